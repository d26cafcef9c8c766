"""Propagation models: fading and its taps, the superposition of signals, and noise."""
