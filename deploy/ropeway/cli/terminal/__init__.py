"""What commands show on standard output and standard error."""
