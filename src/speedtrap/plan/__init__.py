"""Settings, selections and dashboard tags, turned into a plan."""
