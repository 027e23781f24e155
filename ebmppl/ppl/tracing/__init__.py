"""The tracing of a model function, which turns it into a `Target`."""
