"""One `Format` for each kind of row."""
