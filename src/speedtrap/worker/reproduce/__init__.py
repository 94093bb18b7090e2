"""Records the graphs that a failing cell compiles, and makes workloads of parts of them."""
