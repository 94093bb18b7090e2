"""Single kernels, scored in bytes or FLOPs a second."""
