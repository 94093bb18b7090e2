"""Measures a user's script as it stands.

Outside it, `measure` starts the command through `processes`, and `timing` orders its steps. Inside it, `hook` obeys:
`calls` watches what is compiled, `steps` finds where a step ends, and `replay` gives calls to the usual check.
"""
