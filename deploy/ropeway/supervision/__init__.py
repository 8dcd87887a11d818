"""Internal: starts, watches, restarts and drains the processes of a server."""
