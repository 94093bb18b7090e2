"""The words that every other part shares. Standard library only: this runs inside the environment under test."""
