"""The defaults that all recipes share, where they differ from the libraries' or follow from other settings."""

from collections.abc import Mapping
from typing import Any

from recipes.config.conversion import coerce
from recipes.config.settings import as_storable
from recipes.config.values import defaults_of, field_types
from trainers.runtime.errors import Refusal


def shared_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults of any recipe, for a user who gave these settings."""
    defaults: dict[str, Any] = {"report_to": "tensorboard", "save_total_limit": 2, "do_train": True}
    if given.get("push_to_hub"):
        defaults["hub_strategy"] = "end"
    if "per_device_train_batch_size" in given:
        defaults["per_device_eval_batch_size"] = given["per_device_train_batch_size"]
    if given.get("train_sampling_strategy") == "sequential" and given.get("streaming"):
        defaults["shuffle_buffer_size"] = 1
    if given.get("early_stopping_patience"):
        defaults["load_best_model_at_end"] = True

    keeps_best_model = given.get("load_best_model_at_end", defaults.get("load_best_model_at_end", False))
    return defaults | _schedule_defaults(given, keeps_best_model)


def _schedule_defaults(given: Mapping[str, Any], keeps_best_model: bool) -> dict[str, Any]:
    """Return when to evaluate and when to save. To keep the best model, Trainer needs both on the same schedule."""
    defaults: dict[str, Any] = {}
    if keeps_best_model:
        if given.get("save_strategy") == "no":
            raise Refusal("Keeping the best model needs checkpoints. Remove --save_strategy no.")
        defaults["eval_strategy"] = "epoch" if given.get("save_strategy") == "epoch" else "steps"
        has_eval_schedule = "eval_steps" in given or "eval_strategy" in given
        if given.get("save_steps") and not has_eval_schedule:
            defaults["eval_steps"] = given["save_steps"]
    if given.get("eval_steps"):
        defaults["eval_strategy"] = "steps"

    eval_strategy = given.get("eval_strategy", defaults.get("eval_strategy", "no"))
    if eval_strategy == "no":
        return defaults
    defaults["do_eval"] = True
    if keeps_best_model:
        defaults["save_strategy"] = eval_strategy
        if given.get("eval_steps") and given.get("save_strategy", eval_strategy) == "steps":
            defaults["save_steps"] = given["eval_steps"]
    return defaults


def changed_defaults(stored: Mapping[str, Any], today: Mapping[str, Any], classes: tuple[type, ...]) -> dict[str, Any]:
    """Return those of a run's `stored` defaults that differ from `today`'s, converted to their fields' types."""
    types = field_types(classes)
    current = as_storable({**defaults_of(classes), **today})
    changed = {}
    for name, value in stored.items():
        if name in types and value != current.get(name):
            changed[name] = None if value is None else coerce(name, value, types[name])
    return changed
