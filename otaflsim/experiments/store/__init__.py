"""Stores a run on disk: its folder, its checkpoint, and the identity of its experiment."""
