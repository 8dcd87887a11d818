"""Internal: one model on one device, run an iteration at a time."""
