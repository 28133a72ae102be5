"""What only PyTorch 2.8 to 2.13 need, which have no `Backend` for Python."""
