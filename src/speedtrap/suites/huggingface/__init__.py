"""Models from transformers, under the names that PyTorch's nightly uses."""
