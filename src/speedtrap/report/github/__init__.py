"""Comments, job summaries and issues."""
