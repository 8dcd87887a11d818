"""Internal: ropeway against its peers and its own baselines, in one run."""
