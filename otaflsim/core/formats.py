"""The formats of run, sweep and export folders, and the names that their readers share."""

FORMAT = 3
EXPORT_FORMAT = 3
MANIFEST = "manifest.json"
CONFIG = "config.toml"
CONTENT = " content"
"""Ends the entries of an identity that stand for code or objects, which no config's text shows."""
VARIES = "(varies)"
"""Stands, in a sweep's identity, for an entry that its points need not share."""
