"""Holds the config, the training loop, run folders, sweeps, replays and recordings."""
