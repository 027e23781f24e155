"""What shared code needs from Pyro or NumPyro, and how it reads their distributions."""
