"""Any input as checked rows, by one path. Nothing here needs a host."""
