"""Internal: the arithmetic of a model, behind one interface with three back ends."""
