"""How a rank proves that it belongs to the job."""
