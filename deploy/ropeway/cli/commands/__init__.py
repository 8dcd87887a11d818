"""The subcommands of `ropeway`. Each imports what it needs only when it runs."""
