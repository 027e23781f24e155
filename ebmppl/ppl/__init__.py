"""Everything that touches a model function, written once against the `Host` protocol."""
