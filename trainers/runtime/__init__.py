"""Helpers that any part of the package may use: errors, console output, files, processes, sharding and memory."""
