"""All that is particular to TRL. Only `trainers.py` needs it to be installed."""
