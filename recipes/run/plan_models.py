"""The part of planning a job that finds its models, and settles their chat template and adapter."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from peft import PeftConfig
from transformers import PreTrainedModel

from recipes.config.settings import Settings
from recipes.core.hooks import Hooks
from recipes.core.models import FrozenModel, Models
from recipes.data.render.template import unused_template_arguments, writes_date
from recipes.run.chaining import continue_adapter
from recipes.run.model_checks import refuse_unusable_lora_settings
from trainers.models.adapters import lora_config
from trainers.models.heads import Head
from trainers.models.source import KEPT_BASE_FOLDER, find_model, quick_digest
from trainers.models.tokenizer import load_tokenizer
from trainers.runtime.errors import Refusal


def find_trained_model(settings: Settings, head: Head, hooks: Sequence[Hooks]) -> tuple[Settings, Models]:
    """Return the model to train with its tokenizer, and the settings with any chat template that the recipe chose."""
    models = _find_model(settings, head)
    may_choose_template = "chat_template" not in settings.given_or_chosen and settings.origin.takes_recipes_template
    if not may_choose_template:
        return settings, models
    for hook in reversed(hooks):  # A later hook overrides an earlier one.
        template = hook.chat_template(settings, models)
        if template:
            settings = settings.with_chosen(chat_template=template)
            return settings, _find_model(settings, head)
    return settings, models


def find_frozen_models(settings: Settings, models: Models, hooks: Sequence[Hooks]) -> list[FrozenModel]:
    """Return the frozen models that the hooks ask for, such as a reference model. For each role, the last counts."""
    by_role = {frozen.role: frozen for hook in hooks for frozen in hook.frozen_models(settings, models)}
    return list(by_role.values())


def with_template_date(settings: Settings, models: Models) -> Settings:
    """Return the settings with a fixed date, if the chat template writes today's. Refuse arguments that it ignores."""
    ignored = list(unused_template_arguments(models.tokenizer, settings.data.chat_template_kwargs))
    if ignored:
        raise Refusal(f"--chat_template_kwargs has {ignored[0]}, which the chat template doesn't use. Remove it.")

    if writes_date(models.tokenizer):
        # A run that resumes on another day must give the same tokens.
        date = settings.data.template_date or settings.saved_settings.get("template_date") or settings.origin.start_date
        return settings.with_chosen(template_date=date)
    if settings.given.get("template_date"):
        raise Refusal("--template_date has no effect, because the chat template writes no date. Remove it.")
    return settings


def plan_adapter(
    settings: Settings, models: Models, skeleton: PreTrainedModel
) -> tuple[Settings, Models, PeftConfig | None]:
    """Return the config of the adapter that is trained, or None, after the settings and models that go with it.

    A model that is an adapter already is trained further, and its own rank and layers become the settings.
    """
    source = models.source
    if not source.adapter:
        adapter = lora_config(settings.model, skeleton, models.new_token_ids, models.towers)
        if adapter:
            refuse_unusable_lora_settings(adapter, skeleton)
        return settings, models, adapter

    settings, grown_adapter = continue_adapter(settings, source, skeleton, models.new_token_ids)
    models = replace(models, grown_adapter=grown_adapter)
    if not settings.model.use_peft:  # The adapter is merged, and all weights are trained.
        return settings, models, None
    return settings, models, grown_adapter or source.adapter


def _find_model(settings: Settings, head: Head) -> Models:
    """Locate the model to train, and load its tokenizer but not its weights."""
    options = settings.loading
    name = _model_location(settings)
    source = find_model(name, settings.model.model_revision, options.trust_remote_code, settings.data.cache_dir)
    if settings.origin.has_towers is False and source.adapter is None:
        # The run started without the model's image encoder, so its checkpoints have no weights for one.
        source = replace(source, has_towers=False)

    tokenizer_source = source
    if options.tokenizer_name:
        tokenizer_source = replace(source, name=options.tokenizer_name, revision=None)
    tokenizer, new_token_ids = load_tokenizer(
        tokenizer_source, settings.data.chat_template, options.eos_token, options.pad_token
    )
    return Models(source, head, tokenizer, new_token_ids)


def _model_location(settings: Settings) -> str:
    """Return --model_name_or_path, or a resumed run's own copy of that folder if its weights have changed since."""
    name = settings.model.model_name_or_path
    kept_copy = Path(settings.training.output_dir, KEPT_BASE_FOLDER).expanduser()
    if not (settings.saved_settings and kept_copy.is_dir()):
        return name
    folder = Path(name).expanduser().resolve()
    is_copy_of_folder = (kept_copy / "origin").read_text() == str(folder)
    if is_copy_of_folder and quick_digest(folder) != quick_digest(kept_copy):
        return str(kept_copy)
    return name
