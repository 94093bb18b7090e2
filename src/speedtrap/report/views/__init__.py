"""Each view makes a document."""
