"""Internal: the `ropeway` command. Its commands and flags are public; these modules are not."""
