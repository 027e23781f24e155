"""From a model function to a `Target`."""
