"""The checks that decide which savings are safe: probes, the audit, `verify`, and those made at every step."""
