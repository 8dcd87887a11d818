"""Serves an engine to routers."""
