"""Models, the gradient engine, algorithms and evaluation. None of them depends on the radio."""
