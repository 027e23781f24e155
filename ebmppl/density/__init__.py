"""A model as plain arrays: unit families, layers, couplings and the `Target` that joins them."""
