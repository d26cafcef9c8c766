"""The dense route: FedSGD, FOMAML and MAML on a network of dense layers.

It forms no gradient for each client. It computes S runs at once, which are the points of a sweep
that advance in lockstep. Tensors [S·n, ...] hold the n clients of the first run, then those of the
second, and so on. A layer has I inputs and O outputs, and a client has r rows of samples.
"""
