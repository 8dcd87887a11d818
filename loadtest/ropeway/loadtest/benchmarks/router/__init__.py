"""`ropeway benchmark router`: a real router, alone on one core, in front of fake workers."""
