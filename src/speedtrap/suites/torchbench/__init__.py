"""Models from the user's checkout of TorchBench."""
