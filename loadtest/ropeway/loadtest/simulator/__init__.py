"""The real dispatcher and scheduler on a virtual clock. Start at `run.py`."""
