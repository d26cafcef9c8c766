"""Expands one config into many runs, executes them, and joins their results."""
