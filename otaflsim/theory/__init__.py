"""Closed-form results that the simulation is checked against, and convergence bounds."""
