"""Writes the GitHub Actions workflows."""
