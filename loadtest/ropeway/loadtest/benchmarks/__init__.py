"""Internal: the subcommands of `ropeway benchmark`. Each starts the servers that it measures."""
