"""The code that every layer shares: errors, random keys, typed settings and atomic writes."""
