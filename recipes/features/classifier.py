"""`--label_column`: train a classifier, with defaults that learn from a few hundred rows.

Some rows are held out, the accuracy on them is measured after each epoch, and the best epoch's model is kept.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from recipes.config.arguments import DataArguments, size_to_hold_out
from recipes.config.defaults import shared_defaults
from recipes.config.settings import Settings
from recipes.config.values import instantiate
from recipes.core.hooks import Hooks
from recipes.scoring.settings import LABEL_ACCURACY
from trainers.runtime.errors import Refusal

if TYPE_CHECKING:
    from recipes.core.models import Models
    from recipes.data.load import Data

# docs/results.md has the measurements behind these defaults.
_HELD_OUT_FRACTION = 0.1
# A tenth of a small data set would be too few rows to choose an epoch, or to give an accuracy an interval.
_HELD_OUT_FRACTION_OF_SMALL_DATA = 0.2
_MOST_ROWS_OF_SMALL_DATA = 250
_FULL_LEARNING_RATE = 1e-4
_LORA_LEARNING_RATE = 2e-3
# The same step of each weight changes a wider layer's output more. So above this hidden size, the rate is lowered.
_WIDEST_MODEL_AT_FULL_RATE = 1024
_WARMUP_FRACTION = 0.05
# A small data set gets the most epochs. A larger one gets as many as it takes to train on this many rows.
_MOST_EPOCHS = 8
_FEWEST_EPOCHS = 3
_ROWS_IN_ALL_EPOCHS = 4000


def classifier_defaults(given: Mapping[str, Any], shared: dict[str, Any]) -> dict[str, Any]:
    """Return the defaults of a run with --label_column, for a user who gave these settings. `shared` has all others."""
    defaults = shared | {"learning_rate": _LORA_LEARNING_RATE if given.get("use_peft") else _FULL_LEARNING_RATE}
    defaults["warmup_steps"] = _WARMUP_FRACTION  # Trainer takes a number below 1 as a fraction of the steps.

    is_evaluation_off = given.get("do_eval") is False or given.get("eval_strategy") == "no"
    if is_evaluation_off or given.get("do_train") is False:
        return defaults
    eval_fraction = _default_eval_fraction(given)
    if eval_fraction:
        defaults["eval_fraction"] = eval_fraction

    implied: dict[str, Any] = {}
    if given.get("load_best_model_at_end", given.get("save_strategy") != "no"):
        implied |= {"load_best_model_at_end": True, "metric_for_best_model": LABEL_ACCURACY}
    has_own_schedule = given.keys() & {"eval_steps", "save_steps"} or given.get("save_strategy") == "steps"
    if not has_own_schedule:
        implied["eval_strategy"] = "epoch"
    return defaults | shared_defaults(implied | dict(given)) | implied


def _default_eval_fraction(given: Mapping[str, Any]) -> float | None:
    """Return the share of the train rows to hold out, or None if the settings or the data set supply eval rows."""
    from recipes.data.source_settings import find_eval_sources, find_train_sources

    if size_to_hold_out(given):
        return None
    args = instantiate(DataArguments, given)
    sources = find_train_sources(args)
    if find_eval_sources(args, sources, finds_eval_split=True):
        return None

    rows = chain.from_iterable(source.rows(set(), lambda column: column == args.label_column) for source in sources)
    try:
        first_rows = list(islice(rows, _MOST_ROWS_OF_SMALL_DATA + 1))
    except Refusal:  # What is wrong with the data is reported when the run reads all of it.
        return _HELD_OUT_FRACTION
    is_small = len(first_rows) <= _MOST_ROWS_OF_SMALL_DATA
    return _HELD_OUT_FRACTION_OF_SMALL_DATA if is_small else _HELD_OUT_FRACTION


class TrainClassifier(Hooks):
    """Chooses a classifier's number of epochs and its learning rate. `ScoreAnswers` measures its accuracy."""

    def check(self, settings: Settings) -> None:
        """Refuse to train a classifier's prompts, since its answers could not be told from them."""
        args = settings.training
        if settings.data.label_column and False in (args.assistant_only_loss, args.completion_only_loss):
            raise Refusal(
                "With --label_column, only the labels are trained on. Remove --assistant_only_loss false and "
                "--completion_only_loss false."
            )

    def choose_settings(self, settings: Settings, models: Models, data: Data) -> dict[str, Any]:
        """Return epochs that suit the data's size and a rate that suits the model's, unless the user has set them."""
        if not (settings.data.label_column and data.train):
            return {}
        chosen = {}

        has_own_length = settings.given.keys() & {"num_train_epochs", "max_steps"}
        if not has_own_length:
            epochs = round(_ROWS_IN_ALL_EPOCHS / data.train.counts.kept)
            chosen["num_train_epochs"] = float(min(max(epochs, _FEWEST_EPOCHS), _MOST_EPOCHS))

        width = models.source.config.get_text_config().hidden_size
        if "learning_rate" not in settings.given and width > _WIDEST_MODEL_AT_FULL_RATE:
            learning_rate = settings.training.learning_rate * _WIDEST_MODEL_AT_FULL_RATE / width
            chosen["learning_rate"] = float(f"{learning_rate:.2g}")  # Two digits are easier to read and to pass on.
        return chosen
