"""Embeds the same passages with ropeway over HTTP and with libraries, in turn."""
