"""What runs a job: the communicator, its start-up and settings, and the launcher."""
