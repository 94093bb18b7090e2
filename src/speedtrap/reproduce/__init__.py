"""From a failing cell to a short script that shows the same fault."""
