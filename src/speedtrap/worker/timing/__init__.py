"""Latency and rates: sampling, paired turns, and profiles."""
