"""Where a store is shared: a directory, a bucket or a git branch."""
