"""One flat record for each cell."""
