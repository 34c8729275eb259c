"""Errors, the console, processes and memory. Nothing here knows a model or a trainer."""
