"""A run's typed settings, and the defaults that are ours."""

import copy
import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import yaml
from transformers import TrainingArguments
from transformers.integrations import get_available_reporting_integrations

from recipes import __version__
from recipes.config.arguments import DataArguments, LoadingOptions, ModelArguments, RunArguments
from recipes.config.hardware import device_type, pick_precision, refuse_unavailable
from recipes.config.origin import Origin, SavedRun
from recipes.config.values import coerce, defaults_of, field_types, instantiate
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal
from trainers.runtime.files import FORMAT_VERSION

T = TypeVar("T")
# About this call and not about the run, so run.yaml and the model card leave them out.
MOMENTARY = (
    "hub_token", "overwrite_output_dir", "resume_from_checkpoint", "dry_run", "dump_tokens", "dump_evaluations",
    "local_rank", "resume_with_changed_data", "expected_weights",
)  # fmt: skip
_SECRETS = (
    "token", "use_auth_token", "hf_token", "access_token", "api_key", "authorization", "headers", "proxies",
    "storage_options",
)  # fmt: skip
_NEED_GPUS = ("fsdp", "fsdp_config", "deepspeed", "tf32", "ddp_backend", "parallelism_config")


@dataclass(frozen=True)
class Settings:
    recipe: str
    model: ModelArguments
    data: DataArguments
    run: RunArguments
    own: Any  # the recipe's arguments
    training: TrainingArguments
    given: Mapping[str, Any]  # by the user
    inputs: Mapping[str, Any]  # that, and all that was picked: what the dataclasses were made from
    started_with: Mapping[str, Any]  # the fixed settings of the run that is being resumed, or {} for a new run
    origin: Origin  # of that run, or today's
    implied: Mapping[str, Any]  # our defaults, where they differ from the dataclasses'
    config_file: str | None = None

    @property
    def classes(self) -> tuple[type, ...]:
        return tuple(map(type, (self.model, self.data, self.run, self.own, self.training)))

    @property
    def loading(self) -> LoadingOptions:
        return self.fill(LoadingOptions)

    @property
    def streams(self) -> bool:
        """With --max_train_samples alone, a stream's first rows are read once and then held like any others."""
        return self.data.streaming and self.training.max_steps > 0

    @property
    def evaluates(self) -> bool | None:
        """None where that depends on there being eval data."""
        return self.training.do_eval if "do_eval" in self.inputs else None

    @property
    def finds_eval_split(self) -> bool:
        """Whether a validation or test split is used though none was named."""
        return self.evaluates or (self.evaluates is None and self.given.get("eval_strategy") != "no")

    def fill(self, cls: type[T], **others: Any) -> T:
        """A dataclass whose fields take the settings of their names, where this recipe has them."""
        values = vars(self.training) | vars(self.data) | vars(self.own)
        return instantiate(cls, {name: value for name, value in values.items() if value is not None} | others)

    def with_picks(self, **picks: Any) -> "Settings":
        """A copy with settings that depend on the model or the data."""
        homes = {name: copy.copy(getattr(self, name)) for name in ("model", "data", "run", "own", "training")}
        for name, value in picks.items():
            setattr(next((home for home in homes.values() if hasattr(home, name)), homes["training"]), name, value)
        return dataclasses.replace(self, **homes, inputs={**self.inputs, **picks})

    def everything(self) -> dict[str, Any]:
        return _as_json({**defaults_of(self.classes), **self.inputs, "hub_token": None})

    def defaults(self) -> dict[str, Any]:
        """Return the default of each setting that wasn't given, before the model or the data have changed any."""
        values = _as_json({**defaults_of(self.classes), **self.implied})
        return {name: value for name, value in values.items() if name not in (*self.given, *MOMENTARY)}

    def recorded(self) -> dict[str, Any]:
        """The settings that reproduce the run: its inputs, and the defaults that readers look for."""
        names = [*self.inputs, "seed", "per_device_train_batch_size", "gradient_accumulation_steps"]
        names += ["lr_scheduler_type", "max_length", "loss_type"]
        if self.training.max_steps < 0:
            names.append("num_train_epochs")
        if self.model.use_peft:
            names += ["lora_r", "lora_alpha", "lora_dropout"]
        if self.training.do_train and self.evaluates is None:
            names.remove("do_train")  # a recipe may take an explicit --do_train to turn evaluation off
        values = self.everything()
        return {name: values[name] for name in names if name in values and name not in MOMENTARY}

    def to_yaml(self, weights: Mapping[str, str]) -> str:
        """Return the text of run.yaml. `weights` has the identity of each model that the run began from."""
        recorded = self.recorded()
        defaults = {name: value for name, value in self.everything().items() if name not in (*recorded, *MOMENTARY)}
        content = {
            "format_version": FORMAT_VERSION,
            "release": __version__,
            "recipe": self.recipe,
            **recorded,
            "expected_weights": dict(weights),
            "defaults": defaults,
        }
        return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)


def make_settings(
    recipe: str, classes: tuple[type, ...], given: dict[str, Any], implied: dict[str, Any], saved: SavedRun | None
) -> Settings:
    """Build the dataclasses. `saved` is the run that is being resumed, if there is one."""
    earlier, origin = saved or SavedRun({}, Origin())
    device = device_type(given.get("use_cpu", False))
    inputs = given | {name: value for name, value in implied.items() if name not in given}
    inputs |= pick_precision(given, device, earlier)
    path = inputs.pop("chat_template_path", None)
    if path and inputs.setdefault("chat_template", path) != path:
        raise Refusal("--chat_template and --chat_template_path name different templates. Give only one.")
    values = {"disable_tqdm": False, "log_level_replica": "error"} | inputs | {"use_cpu": device == "cpu"}
    if inputs.get("dry_run"):  # a cluster's settings can be tried on a laptop
        values |= dict.fromkeys(_NEED_GPUS) | {"report_to": "none"}
    else:
        refuse_unavailable(inputs, device)
    try:
        model, data, run, own, training = (instantiate(cls, values) for cls in classes)
    except (ValueError, ImportError, OSError, TypeError) as error:
        raise Refusal(str(error)) from error
    missing = set(training.report_to) - set(get_available_reporting_integrations())
    if missing:
        raise Refusal(f"--report_to {min(missing)} is unknown or not installed. Install it, or use tensorboard.")
    if training.n_gpu > 1:
        notice(f"using one of {training.n_gpu} GPUs; start with `accelerate launch` to use them all")
        training._n_gpu = 1  # as Trainer itself does to turn DataParallel off, which TRL refuses
    return Settings(recipe, model, data, run, own, training, given, inputs, earlier, origin, implied)


def changed_defaults(stored: Mapping[str, Any], today: Mapping[str, Any], classes: tuple[type, ...]) -> dict[str, Any]:
    """Return the `stored` defaults of a run that differ from `today`'s, in their fields' types."""
    types = field_types(classes)
    current = _as_json({**defaults_of(classes), **today})
    changed = [name for name in stored if name in types and stored[name] != current.get(name)]
    return {name: None if stored[name] is None else coerce(name, stored[name], types[name]) for name in changed}


def shared_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """Our defaults, where they differ from the libraries' or follow from other settings."""
    implied: dict[str, Any] = {"report_to": "tensorboard", "save_total_limit": 2, "do_train": True}
    if given.get("push_to_hub"):
        implied["hub_strategy"] = "end"
    if "per_device_train_batch_size" in given:
        implied["per_device_eval_batch_size"] = given["per_device_train_batch_size"]
    if given.get("train_sampling_strategy") == "sequential" and given.get("streaming"):
        implied["shuffle_buffer_size"] = 1
    if given.get("early_stopping_patience"):
        implied["load_best_model_at_end"] = True
    keeps_best = given.get("load_best_model_at_end", implied.get("load_best_model_at_end"))
    if keeps_best:
        if given.get("save_strategy") == "no":
            raise Refusal("The best model is kept as a checkpoint. Leave --save_strategy no out.")
        implied["eval_strategy"] = "epoch" if given.get("save_strategy") == "epoch" else "steps"
        if given.get("save_steps") and not given.keys() & {"eval_steps", "eval_strategy"}:
            implied["eval_steps"] = given["save_steps"]
    if given.get("eval_steps"):
        implied["eval_strategy"] = "steps"
    schedule = given.get("eval_strategy", implied.get("eval_strategy", "no"))
    if schedule != "no":
        implied["do_eval"] = True
        if keeps_best:
            implied["save_strategy"] = schedule
            if given.get("eval_steps") and given.get("save_strategy", schedule) == "steps":
                implied["save_steps"] = given["eval_steps"]
    return implied


def _as_json(values: dict[str, Any]) -> dict[str, Any]:
    def simplified(value: Any) -> Any:
        is_config = dataclasses.is_dataclass(value)
        return {k: v for k, v in vars(value).items() if isinstance(v, int | str)} if is_config else str(value)

    def without_secrets(entries: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in entries.items() if name.lower() not in _SECRETS}

    return json.loads(json.dumps(values, default=simplified), object_hook=without_secrets)
