"""Scorers, which give each answer a number, and the reward functions for TRL that are made of them."""
