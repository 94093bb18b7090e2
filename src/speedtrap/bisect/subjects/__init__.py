"""What is run at each revision: a command, or a cell."""
