"""The records of PyTorch's benchmark database."""
