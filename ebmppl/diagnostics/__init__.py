"""ArviZ's containers, and the mixing report. Only NumPy arrays come this far."""
