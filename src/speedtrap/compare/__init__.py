"""Measures two sides in pairs of processes, until a sequential test decides."""
