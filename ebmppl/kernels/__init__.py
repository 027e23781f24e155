"""Markov kernels, one a file, as pure functions of a `Target`."""
