"""Plain torch, written to be read: the oracle that tests hold the other back ends to."""
