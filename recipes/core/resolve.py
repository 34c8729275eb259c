"""Turn flags, a YAML file or Python values into a recipe's `Settings`. `resolve_settings` has all the steps."""

from collections.abc import Callable, Mapping
from typing import Any

from transformers import TrainingArguments
from transformers.integrations import get_available_reporting_integrations

from recipes import __version__
from recipes.compat.settings import UNNUMBERED_RELEASE
from recipes.config.checks import check_together
from recipes.config.defaults import changed_defaults, shared_defaults
from recipes.config.dependents import effective_settings
from recipes.config.given import config_defaults, given_settings
from recipes.config.hardware import device_type, pick_precision, refuse_unavailable
from recipes.config.origin import Origin, SavedRun
from recipes.config.settings import Settings
from recipes.config.values import SETTINGS_THAT_TAKE_FUNCTIONS, fields_of, instantiate
from recipes.core.hooks import RecipeArguments
from recipes.core.metrics import objective_of
from recipes.core.recipe import Recipe
from recipes.task.inheriting import inherited_settings
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal

SavedRunFinder = Callable[[Mapping[str, Any]], SavedRun | None]
_SETTINGS_THAT_NEED_GPUS = ("fsdp", "fsdp_config", "deepspeed", "tf32", "ddp_backend", "parallelism_config")


def resolve_settings(
    recipe: Recipe, values: Mapping[str, Any], find_saved_run: SavedRunFinder | None = None
) -> Settings:
    """Return the settings of a run, checked as far as that is possible without its model and data.

    `find_saved_run` is called with the settings that the user gave, and returns the run that they resume, if any.
    """
    # 1. Collect what the user gave and what the model's task implies, and refuse whatever would have no effect.
    given = given_settings(recipe.dataclasses, values, recipe.name)
    saved_run = find_saved_run(given) if find_saved_run else None
    given |= _settings_of_earlier_stage(recipe, given, saved_run, values.get("config"))
    given = effective_settings(recipe.dataclasses, given, _todays_defaults(recipe, given), recipe.dependents)
    _refuse_what_recipe_lacks(recipe, given)

    # 2. Add the defaults. A run that an earlier release started keeps the defaults that it had then.
    defaults = _todays_defaults(recipe, given)
    defaults |= _earlier_defaults(recipe, defaults, saved_run, values.get("config"))
    chosen = given | {name: value for name, value in defaults.items() if name not in given}
    _merge_chat_template_path(chosen)

    # 3. Choose the device and the precision for this machine.
    saved_settings = saved_run.fixed_settings if saved_run else {}
    device = device_type(given.get("use_cpu", False))
    chosen |= pick_precision(given, device, saved_settings)

    # 4. Build the dataclasses, each of which checks its own fields.
    model, data, run, own, training = _build_dataclasses(recipe, chosen, device)
    _refuse_missing_trackers(training)
    _use_one_gpu_per_process(training)
    settings = Settings(
        recipe=recipe.name,
        model=model,
        data=data,
        run=run,
        own=own,
        training=training,
        given=given,
        default_overrides=defaults,
        given_or_chosen=chosen,
        saved_settings=saved_settings,
        origin=saved_run.origin if saved_run else Origin(),
        config_file=values.get("config"),
    )

    # 5. Check the settings against each other.
    if model.use_peft and model.lora_task_type != recipe.head.task_type:
        raise Refusal(f"This recipe always uses --lora_task_type {recipe.head.task_type}. Remove that flag.")
    check_together(settings)
    for hooks in recipe.hooks_for(own):
        hooks.check(settings)
    return settings


def _settings_of_earlier_stage(
    recipe: Recipe, given: Mapping[str, Any], saved_run: SavedRun | None, config_file: str | None
) -> dict[str, Any]:
    """Return the settings that the run inherits from its model's task, and name them to the user.

    A run that is repeated from its run.yaml inherits nothing, since that file has all of its settings. A resumed run
    inherits only what it did when it started.
    """
    if config_file and config_defaults(config_file):
        return {}
    if saved_run and saved_run.origin.release == UNNUMBERED_RELEASE:
        return {}
    inherited = inherited_settings(given, recipe.format)
    if saved_run:
        inherited = {name: value for name, value in inherited.items() if name not in saved_run.origin.defaults}
    if inherited:
        flags = ", ".join(f"--{name}" for name in inherited)
        notice(
            f"As in the training of {given['model_name_or_path']}, this run uses its {flags}. Pass any to change it."
        )
    return inherited


def _refuse_what_recipe_lacks(recipe: Recipe, given: Mapping[str, Any]) -> None:
    """Refuse --cut_long_rows or a --loss_type that this recipe doesn't support."""
    if given.get("cut_long_rows") and not _can_truncate_rows(recipe):
        raise Refusal("--cut_long_rows has no effect, because this recipe never truncates a row. Remove it.")

    loss_types = given.get("loss_type") or []
    if isinstance(loss_types, str):
        loss_types = [loss_types]
    for loss_type in loss_types:
        if recipe.losses and loss_type not in recipe.losses:
            raise Refusal(f"Unknown --loss_type {loss_type}. Choose from {', '.join(recipe.losses)}.")


def _can_truncate_rows(recipe: Recipe) -> bool:
    return "cut_long_rows" in fields_of([recipe.format])


def _todays_defaults(recipe: Recipe, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return this release's defaults for a user who gave these settings, where they differ from the libraries'."""
    full_learning_rate, lora_learning_rate = recipe.learning_rates
    defaults = recipe.all_defaults | {"learning_rate": full_learning_rate} | shared_defaults(given)

    uses_packing = given.get("packing") or given.get("eval_packing")
    if recipe.format.has_prompts and not uses_packing:
        defaults.setdefault("max_length", None)  # It becomes the model's context length, once the model is known.
    if given.get("use_peft"):
        defaults["learning_rate"] = lora_learning_rate
        defaults["lora_task_type"] = recipe.head.task_type

    objective = objective_of(recipe.metrics)
    keeps_best_model = given.get("load_best_model_at_end", defaults.get("load_best_model_at_end"))
    if objective.replaces_loss and keeps_best_model:
        defaults["metric_for_best_model"] = objective.name

    if issubclass(recipe.arguments, RecipeArguments):
        return recipe.arguments.implied(given, defaults)
    return defaults


def _earlier_defaults(
    recipe: Recipe, todays_defaults: dict[str, Any], saved_run: SavedRun | None, config_file: str | None
) -> dict[str, Any]:
    """Return the defaults that have changed since the run started, or since the given run.yaml was written."""
    earlier: dict[str, Any] = {}
    if config_file:
        earlier |= changed_defaults(config_defaults(config_file), recipe.all_defaults, recipe.dataclasses)
    if saved_run and saved_run.origin.release != __version__:
        earlier |= changed_defaults(saved_run.origin.defaults, todays_defaults, recipe.dataclasses)
    if not _can_truncate_rows(recipe):
        earlier.pop("cut_long_rows", None)
    # No default names a function. The run's folder may be someone else's, and must not be able to make code run.
    return {name: value for name, value in earlier.items() if name not in SETTINGS_THAT_TAKE_FUNCTIONS}


def _merge_chat_template_path(values: dict[str, Any]) -> None:
    """Move TRL's --chat_template_path to --chat_template, which applies it before the rows are tokenised."""
    path = values.pop("chat_template_path", None)
    if not path:
        return
    if values.get("chat_template", path) != path:
        raise Refusal("--chat_template and --chat_template_path name different templates. Pass only one of them.")
    values["chat_template"] = path


def _build_dataclasses(recipe: Recipe, chosen: dict[str, Any], device: str) -> list[Any]:
    """Return one instance of each of the recipe's dataclasses, in the order of `Recipe.dataclasses`."""
    # These are about this machine and its console, so they aren't stored with the run.
    values = {"disable_tqdm": False, "log_level_replica": "error"} | chosen
    values["use_cpu"] = device == "cpu"

    if chosen.get("dry_run"):  # A dry run can try a cluster's settings on a laptop.
        values |= dict.fromkeys(_SETTINGS_THAT_NEED_GPUS, None)
        values["report_to"] = "none"
    else:
        refuse_unavailable(chosen, device)

    try:
        return [instantiate(cls, values) for cls in recipe.dataclasses]
    except (ValueError, ImportError, OSError, TypeError) as error:  # how the libraries reject settings
        raise Refusal(str(error)) from error


def _refuse_missing_trackers(training: TrainingArguments) -> None:
    missing = sorted(set(training.report_to) - set(get_available_reporting_integrations()))
    if missing:
        raise Refusal(f"--report_to {missing[0]} is unknown or not installed. Install it, or use tensorboard.")


def _use_one_gpu_per_process(training: TrainingArguments) -> None:
    """Stop Trainer from using DataParallel, which TRL's trainers reject, when one process sees several GPUs."""
    if training.n_gpu > 1:
        notice(
            f"Only one of the {training.n_gpu} GPUs is used. Continuing on that GPU. Start with `accelerate launch` to "
            "use them all."
        )
        training._n_gpu = 1  # There is no public setting. Trainer sets this attribute for the same purpose.
