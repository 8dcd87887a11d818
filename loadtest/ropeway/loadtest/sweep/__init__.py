"""Many load tests that answer one question: what a setting does, or what rate a server can take."""
