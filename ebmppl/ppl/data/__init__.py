"""The one path from any input to checked rows. Nothing here needs a host."""
