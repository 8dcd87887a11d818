"""Internal: turns the name of a model or an adapter into a folder, which it downloads from the hub if need be."""
