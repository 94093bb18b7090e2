"""Why a cell is as it is, and why it changed, from what it recorded."""
