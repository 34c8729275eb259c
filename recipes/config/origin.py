"""What a run keeps from the day that it started, so that a later release resumes it in the same way."""

from dataclasses import dataclass, field
from datetime import date
from typing import Any, NamedTuple

from recipes import __version__


@dataclass(frozen=True)
class Origin:
    """Stored in run_state.json and in each checkpoint. It may be pushed, so it holds nothing that the user gave."""

    release: str = __version__  # the release that started the run
    start_date: str = field(default_factory=lambda: date.today().isoformat())  # for a template that writes the date
    defaults: dict[str, Any] = field(default_factory=dict)  # the settings that affect the weights and weren't given
    # Whether a recipe may choose the default chat template, as distill does by taking its teacher's.
    takes_recipes_template: bool = True

    # These two decide which weights the run's checkpoints have. They are None until the run has been planned.
    trained_tokens: list[int] | None = None  # the tokens whose embeddings are trained together with the adapter
    has_towers: bool | None = None  # whether the model was loaded with its image or audio encoders


class SavedRun(NamedTuple):
    """The run that a command resumes."""

    fixed_settings: dict[str, Any]  # the settings that may not change when it resumes
    origin: Origin
