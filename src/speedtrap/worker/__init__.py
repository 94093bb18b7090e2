"""Runs inside the environment under test, with nothing but the standard library and torch."""
