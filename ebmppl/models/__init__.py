"""Ready-made models. Each is a short model function, written once against the `Host` protocol."""
