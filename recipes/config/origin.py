"""What a run keeps from the day that it started, whichever release resumes it."""

from dataclasses import dataclass, field
from datetime import date
from typing import Any, NamedTuple

from recipes import __version__


@dataclass(frozen=True)
class Origin:
    """It is stored in run_state.json and in each checkpoint, and may be pushed: it holds nothing that the user gave."""

    release: str = __version__
    start_date: str = field(default_factory=lambda: date.today().isoformat())  # for a template that writes the date
    defaults: dict[str, Any] = field(default_factory=dict)  # the settings that decide its weights and weren't given
    takes_recipes_template: bool = True  # where a recipe has a default chat template, as distill takes its teacher's
    # These two shape the weights in its checkpoints. They are None until the run has chosen.
    trained_tokens: list[int] | None = None  # whose embeddings are trained beside an adapter
    has_towers: bool | None = None  # whether the model was loaded with its parts for images or sound


class SavedRun(NamedTuple):
    """The run that a command resumes."""

    fixed_settings: dict[str, Any]  # those that may not change on resuming. A new run has none
    origin: Origin
