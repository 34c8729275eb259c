"""The three ways to hold a run's train or eval data. Each is a subclass of `base.Split`.

cached.py     rows that are tokenised once, into an Arrow file in the token cache (cache.py)
streamed.py   rows that are tokenised while training reads them
windowed.py   random windows of a corpus that is stored as arrays of token ids
"""
