"""Everything that happens once, before a worker serves."""
