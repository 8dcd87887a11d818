"""What each iteration runs. Plain Python: no tensors, sockets or clocks."""
