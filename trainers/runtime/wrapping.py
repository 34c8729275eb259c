"""Patch a method of one trainer that is already built, whatever its class.

    @wrap_method(trainer)
    def training_step(original, model, inputs, *args):
        return original(model, inputs, *args)

`recipes/run/patches.py` lists the patches that a run applies, and `trainers/speed.py` those of the fast path.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import Trainer

Batch = dict[str, Any]  # a model's inputs by name, as a data collator returns them


def wrap_method(trainer: Trainer) -> Callable[[Callable], None]:
    """Return a decorator that replaces the trainer's method of the same name as the decorated function.

    The function gets the method that it replaces as its first argument.
    """

    def install(function: Callable) -> None:
        original = getattr(trainer, function.__name__)
        setattr(trainer, function.__name__, partial(function, original))

    return install
