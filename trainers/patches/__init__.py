"""Changes to a built trainer that any run needs, and for which the libraries have no argument or callback.

`recipes/run/patches.py` applies them, and lists them in order with their reasons.
"""
