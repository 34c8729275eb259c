"""What `recipes evaluate` and `recipes generate` are made of."""
