"""The commands for unattended runs."""
