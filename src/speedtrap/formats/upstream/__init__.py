"""The files and flags of PyTorch's harness and its scripts."""
