"""The formats of run, sweep and export folders, and the names that their readers share."""

FORMAT = 3
EXPORT_FORMAT = 3
MANIFEST = "manifest.json"
CONFIG = "config.toml"
CONTENT = " content"
"""The suffix of the entries of a run's identity that hash code or objects, which the text of a
config does not show."""
VARIES = "(varies)"
"""The value, in a sweep's identity, of an entry that may differ between the sweep's points."""
