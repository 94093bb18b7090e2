"""From changes to findings: regressions, grouping, identity and titles."""
