"""A document, and its forms as terminal text and Markdown."""
