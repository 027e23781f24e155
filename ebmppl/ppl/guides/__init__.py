"""The guides, bound to a model."""
