"""Unattended work: the nightly cycle, its shared history, and the GitHub workflows that call it."""
