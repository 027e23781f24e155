"""What a person writes in a model, or wraps around one."""
