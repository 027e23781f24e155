"""Training objectives, one a file, as pure functions of a `Batch`."""
