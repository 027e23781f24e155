"""What was written against a release, or saved by one, still works. See `make_samples.py`."""
