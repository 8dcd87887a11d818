"""`python -m ropeway.loadtest.router_benchmark`: a real router, alone on one core, in front of fake workers."""
