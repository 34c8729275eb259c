"""The fast path: run each distinct token prefix of a batch once, and the LM head only where a token is scored.

`layout` finds the prefixes, `attention` attends along them, `head` scores tokens, `path` puts these under a model,
and `support` decides whether that is exact for it.
"""
