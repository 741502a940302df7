"""The checks on real data: the audit, the guard around an objective, and `verify`."""
