"""Internal: the arithmetic of a model, behind one interface with three back ends."""

ARITHMETIC_VERSION = 1  # Part of a worker's fingerprint. Raise it with any change that can move a result by one bit.
