"""Find, load, adapt and merge models."""
