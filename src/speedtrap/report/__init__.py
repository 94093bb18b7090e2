"""Runs and outcomes as people read them."""
