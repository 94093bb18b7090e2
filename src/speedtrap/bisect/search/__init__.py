"""The search alone. It builds and runs nothing."""
