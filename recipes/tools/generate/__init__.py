"""The work of `recipes generate`. It starts at `generate` in answering.py."""
