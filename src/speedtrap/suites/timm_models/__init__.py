"""Image models from timm, under the names that PyTorch's nightly uses."""
