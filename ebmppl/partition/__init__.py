"""Total masses: exact sums, and annealed importance sampling where those are out of reach."""
