"""Callbacks that each work alone on any `transformers.Trainer`. Only the names in `__all__` are public."""

from callbacks.checkpoints import VerifiedCheckpoints, last_verified_checkpoint
from callbacks.guards import DivergenceGuard, StopOnSignal
from callbacks.perplexity import PerplexityCallback
from callbacks.samples import SamplesCallback

__all__ = [
    "DivergenceGuard",
    "PerplexityCallback",
    "SamplesCallback",
    "StopOnSignal",
    "VerifiedCheckpoints",
    "last_verified_checkpoint",
]
