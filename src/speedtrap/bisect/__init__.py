"""Finds the revision that changed a figure or a verdict: the search, which is pure, and what it searches."""
