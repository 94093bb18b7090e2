"""What the formats share: input files, CSV and JSON as people save them, and what a reader returns."""
