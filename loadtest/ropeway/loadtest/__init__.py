"""Internal: workloads, drivers and statistics behind `ropeway loadtest`."""
