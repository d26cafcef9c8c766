"""FedSGD, FOMAML and MAML on a network of dense layers, without a gradient for each client.

It computes for S runs at once, which are the points of a sweep in lockstep. Tensors [S·n, ...]
hold the n clients of the first run, then those of the second, and so on.
"""
