"""Internal: the gRPC front door. Text, limits, queueing and placement live here."""
