"""What is searched: commits, releases and nightlies."""
