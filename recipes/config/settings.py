"""Fill in what the user left open, and make the dataclasses."""

import dataclasses
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import yaml
from transformers import TrainingArguments
from transformers.integrations import get_available_reporting_integrations

from recipes.config.arguments import DataArguments, ModelArguments, RunArguments
from recipes.config.checks import check_together, is_idle, without_idle
from recipes.config.flags import FORMAT_VERSION, given_settings
from recipes.config.hardware import device_type, pick_precision, refuse_unavailable
from recipes.config.values import instantiate
from recipes.recipe import Recipe
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal

# About this call and not about the run, so run.yaml and the model card leave them out.
_MOMENTARY = ("hub_token", "overwrite_output_dir", "resume_from_checkpoint", "dry_run", "dump_tokens", "local_rank")
_ALWAYS_RECORDED = (
    "seed", "num_train_epochs", "per_device_train_batch_size", "gradient_accumulation_steps", "lr_scheduler_type",
    "max_length", "lora_r", "lora_alpha", "lora_dropout", "beta", "loss_type",
)  # fmt: skip
# The trainer neither pushes nor sees the token: it would upload the whole folder, and pickle the token into it.
_KEPT_FROM_TRAINER = {"push_to_hub": False, "hub_token": None}
_NEEDS_GPU = {
    "fsdp": None, "fsdp_config": None, "deepspeed": None, "tf32": None, "ddp_backend": None, "parallelism_config": None,
}  # fmt: skip


@dataclass
class Settings:
    recipe: Recipe
    given: dict[str, Any]
    values: dict[str, Any]  # what was given, and what was picked
    model: ModelArguments
    data: DataArguments
    run: RunArguments
    own: Any
    training: TrainingArguments

    def get(self, name: str) -> Any:
        """A setting's value wherever it lives, and None for one that this recipe lacks."""
        return self.values.get(name, _defaults(self.recipe).get(name))

    def pick(self, **values: Any) -> None:
        """Settle settings that depend on the model or the data."""
        self.values |= values
        for name, value in values.items():
            setattr(self.model if hasattr(self.model, name) else self.training, name, value)

    @property
    def trains(self) -> bool:
        return self.values["do_train"]

    @property
    def evaluates(self) -> bool | None:
        """None where that depends on there being eval data."""
        return self.values.get("do_eval")

    @property
    def finds_eval_split(self) -> bool:
        """Whether a validation or test split is used though none was named."""
        return self.evaluates or (self.evaluates is None and self.given.get("eval_strategy") != "no")

    def everything(self) -> dict[str, Any]:
        return _plain(_defaults(self.recipe) | self.values | {"hub_token": None})

    def recorded(self) -> dict[str, Any]:
        """The settings that reproduce the run."""
        defaults = _defaults(self.recipe)
        usual = {name: defaults[name] for name in _ALWAYS_RECORDED if name in defaults and not is_idle(name, self.get)}
        if self.get("max_steps") > 0:
            del usual["num_train_epochs"]
        # Given alone, `do_train` means more to clm than its default does.
        left_out = (*_MOMENTARY, *["do_train"] * (self.trains and self.evaluates is None))
        return _plain(
            {name: value for name, value in (self.values | usual | self.values).items() if name not in left_out}
        )

    def to_yaml(self) -> str:
        head = {"format_version": FORMAT_VERSION, "recipe": self.recipe.name}
        return yaml.safe_dump(head | self.recorded(), sort_keys=False, allow_unicode=True)


def resolve(recipe: Recipe, values: Mapping[str, Any]) -> Settings:
    given = given_settings(recipe.dataclasses, values, recipe.name, recipe.encoder.takes_pairs)
    device = device_type(given.get("use_cpu", False))
    defaults = _defaults(recipe)
    merged = defaults | _implied(recipe, given) | given
    given = without_idle(given, merged.get)
    resolved = given | {name: value for name, value in _implied(recipe, given).items() if name not in given}
    resolved |= pick_precision(given, device)
    if resolved.get("sanity_check"):
        resolved |= {name: min(resolved.get(name) or 50, 50) for name in ("max_train_samples", "max_eval_samples")}
    if (path := resolved.pop("chat_template_path", None)) and resolved.setdefault("chat_template", path) != path:
        raise Refusal("--chat_template and --chat_template_path name different templates. Give only one.")
    if "num_train_epochs" in given and given.get("max_steps", -1) > 0:
        notice("num_train_epochs: no effect, as max_steps is given; --max_steps -1 goes by epochs")
    if isinstance(modules := resolved.get("lora_target_modules"), list) and re.fullmatch(r"[\w., ]+", modules[0]):
        resolved["lora_target_modules"] = [name.strip() for item in modules for name in item.split(",")]
    check_together((defaults | resolved).get, recipe.scores, recipe.encoder.takes_pairs)

    for_trainer = {"disable_tqdm": False, "log_level_replica": "error"} | resolved | {"use_cpu": device == "cpu"}
    if resolved.get("dry_run"):
        for_trainer |= _NEEDS_GPU | {"report_to": "none"}
    else:
        refuse_unavailable(resolved, device)
    try:
        model, data, run, own = (instantiate(cls, resolved) for cls in recipe.dataclasses[:-1])
        training = instantiate(recipe.config, for_trainer | _KEPT_FROM_TRAINER)
    except (ValueError, ImportError, OSError, TypeError) as error:
        raise Refusal(str(error)) from error
    if missing := set(training.report_to) - set(get_available_reporting_integrations()):
        raise Refusal(f"--report_to {min(missing)} is unknown or not installed. Install it, or use tensorboard.")
    if training.n_gpu > 1:
        notice(f"using one of {training.n_gpu} GPUs; start with `accelerate launch` to use them all")
        training._n_gpu = 1  # as Trainer itself does to turn DataParallel off, which TRL refuses
    return Settings(recipe, given, resolved, model, data, run, own, training)


def _implied(recipe: Recipe, given: Mapping[str, Any]) -> dict[str, Any]:
    """Our defaults, where they differ from the libraries' or follow from other settings."""
    implied = recipe.defaults | {
        "learning_rate": recipe.learning_rates[bool(given.get("use_peft"))],
        "report_to": "tensorboard",
        "save_total_limit": 2,
        "do_train": True,
    }
    if given.get("use_peft"):
        implied["lora_task_type"] = "SEQ_CLS" if recipe.scores else "CAUSAL_LM"
    if given.get("push_to_hub"):
        implied |= {"hub_strategy": "end", "hub_private_repo": True}
    if "per_device_train_batch_size" in given:
        implied["per_device_eval_batch_size"] = given["per_device_train_batch_size"]
    if given.get("eval_steps"):
        implied["eval_strategy"] = "steps"
    schedule = given.get("eval_strategy", implied.get("eval_strategy", "no"))
    if given.get("load_best_model_at_end") and schedule != "no":
        implied["save_strategy"] = schedule
        if given.get("eval_steps") and given.get("save_strategy", schedule) == "steps":
            implied["save_steps"] = given["eval_steps"]
    if given.get("metric_for_best_model"):
        implied["greater_is_better"] = not given["metric_for_best_model"].endswith(("loss", "perplexity", "entropy"))
    if given.get("train_sampling_strategy") == "sequential" and given.get("streaming"):
        implied["shuffle_buffer_size"] = 1
    if schedule != "no":
        implied["do_eval"] = True
    elif recipe.switches_stand_alone and given.get("do_train") and "do_eval" not in given:
        implied["do_eval"] = False
    elif recipe.switches_stand_alone and given.get("do_eval"):
        implied["do_train"] = False
    return implied


def _defaults(recipe: Recipe) -> dict[str, Any]:
    return {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for cls in recipe.dataclasses
        for field in dataclasses.fields(cls)
        if field.init
    }


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    def as_json(value: Any) -> Any:
        is_config = dataclasses.is_dataclass(value)
        return {k: v for k, v in vars(value).items() if isinstance(v, int | str)} if is_config else str(value)

    def without_secrets(entries: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in entries.items() if name not in ("token", "use_auth_token")}

    return json.loads(json.dumps(values, default=as_json), object_hook=without_secrets)
