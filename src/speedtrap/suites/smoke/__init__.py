"""Small real architectures that need only torch."""
