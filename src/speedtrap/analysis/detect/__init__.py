"""Finds where series changed: segments, change points and the noise model."""
