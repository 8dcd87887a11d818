"""Internal: measures each of the worker's features on and off."""
