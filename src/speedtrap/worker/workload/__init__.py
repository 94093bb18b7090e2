"""A workload made ready to run: its model, state and inputs, and the step of either side."""
