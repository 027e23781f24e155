"""Ways to find the hidden layers given the visible ones: sums, solvers and encoders."""
