"""`ropeway selftest`: checks and times the kernels and the engine on one device. It imports neither gRPC nor ZeroMQ."""
