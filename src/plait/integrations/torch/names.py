"""What PyTorch calls the backend, and the devices that it serves."""

NAME = "plait"

DEVICE_TYPES = ("cpu", "cuda")  # PyTorch calls ROCm's GPUs "cuda" too.
