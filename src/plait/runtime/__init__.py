"""What runs a job: the communicator, its faults and monitoring, and the launcher."""
