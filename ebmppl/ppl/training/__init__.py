"""The objectives as a caller meets them, and `fit`."""
