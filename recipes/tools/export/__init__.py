"""The work of `recipes export`. It starts at `export` in conversion.py."""
