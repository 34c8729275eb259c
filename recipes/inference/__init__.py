"""Open a saved model and measure it."""
