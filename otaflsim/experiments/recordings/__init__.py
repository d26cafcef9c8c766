"""Exports one round as SigMF recordings, and decodes the server's estimate from a recording."""
