"""The kernels, bound to a model, and `run_chains`."""
