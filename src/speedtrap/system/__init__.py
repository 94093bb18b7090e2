"""Files, git and environment variables, for every layer above."""
