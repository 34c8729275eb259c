"""Find out what a `--model_name_or_path` names, without loading any weights.

source = find_model("outputs/sft")      # a folder with a LoRA adapter
source.name                             # "/home/me/outputs/sft"
source.base                             # "HuggingFaceTB/SmolLM2-135M", the model that it adapts
"""

import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from peft import PeftConfig
from safetensors import safe_open
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import cached_file

from trainers.models.heads import LM_HEAD, SCORE_HEAD, Head
from trainers.runtime.errors import Refusal
from trainers.runtime.files import digest_files
from trainers.runtime.sharding import zero3_init_disabled

# A pushed adapter whose base model is a local folder has this placeholder instead of the folder's path.
LOCAL_BASE_PLACEHOLDER = "./local-model"
# Here an adapter's run folder keeps links to the files of a base model from another run, which may replace them.
KEPT_BASE_FOLDER = Path(".recipes", "base")

_QUICK_DIGEST_SAMPLES = 16  # blocks of each file


@dataclass(frozen=True)
class ModelSource:
    """Where a model is, and what its configs say. It may be a full model, or an adapter together with its base."""

    name: str  # a hub id or an absolute path
    revision: str | None
    base: str  # An adapter's base model. For a full model, this equals `name`.
    base_revision: str | None
    config: PreTrainedConfig  # of the base model
    adapter: PeftConfig | None
    trust_remote_code: bool
    cache_dir: str | None
    has_towers: bool = False  # The model has encoders for images or sound, which are loaded with it.

    def auto_class(self, head: Head) -> type[AutoModel]:
        """Return the Auto class of transformers that loads this model with the given kind of head."""
        if head is LM_HEAD and self.has_towers:
            # For some such models, `AutoModelForCausalLM` would load only the language model, with other layer names.
            return AutoModelForImageTextToText
        return getattr(transformers, head.auto_class_name)

    @property
    def head(self) -> Head:
        """The kind of head that the model or adapter was saved with."""
        if self.adapter is not None:
            has_score_head = self.adapter.task_type == "SEQ_CLS"
        else:
            architectures = self.config.architectures or ()
            has_score_head = any(name.endswith("ForSequenceClassification") for name in architectures)
        return SCORE_HEAD if has_score_head else LM_HEAD

    @property
    def positions(self) -> int | None:
        """The model's context length in tokens, or None if its config states none."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def vocab_size(self) -> int:
        return self.config.get_text_config().vocab_size

    def commit(self) -> str | None:
        """Return the commit hash of a hub model that is in the cache. Otherwise return the revision as it was given."""
        return _cached_commit(self.name, self.revision, self.cache_dir)

    @cached_property
    def base_digest(self) -> str | None:
        """A quick hash of the base model's weights if they are in a local folder, and otherwise None."""
        return quick_digest(Path(self.base))

    def file(self, filename: str) -> str | None:
        """Return the local path of one of the model's files, downloading it if needed, or None if it doesn't exist."""
        return find_file(self.name, filename, self.revision, self.cache_dir)

    def base_file(self, filename: str, may_download: bool = True) -> str | None:
        """Return the local path of one of the base model's files, or None if it isn't available."""
        return find_file(self.base, filename, self.base_revision, self.cache_dir, local_files_only=not may_download)

    def copy_file(self, filename: str, folder: Path) -> None:
        """Copy a file of the model, or else of its base model, into a folder. Do nothing if neither has the file."""
        path = self.file(filename) or self.base_file(filename)
        if path:
            shutil.copyfile(path, folder / filename)

    def skeleton(self, head: Head) -> PreTrainedModel:
        """Build the model on the meta device, so that its layers can be inspected without loading any weights."""
        try:
            with torch.device("meta"), zero3_init_disabled():
                config_copy = type(self.config).from_dict(self.config.to_dict())
                return self.auto_class(head).from_config(config_copy, trust_remote_code=self.trust_remote_code)
        except ValueError as error:
            raise Refusal(
                f"{self.name} can't be used here, because transformers has no {head.description} for models of type "
                f"{self.config.model_type}. Choose another model."
            ) from error

    def identity(self) -> str:
        """Return a string that changes whenever the weights do.

        It is "id@commit" for a hub model, and a hash of the files for a folder. An adapter gives "base + adapter".
        """
        base_and_model = [(self.base, self.base_revision), (self.name, self.revision)]
        parts = []
        for name, revision in dict.fromkeys(base_and_model):  # For a full model, the two are the same.
            if Path(name).is_dir():
                parts.append(digest_files(_config_and_weight_files(Path(name))))
            else:
                parts.append(f"{name}@{_cached_commit(name, revision, self.cache_dir)}")
        return " + ".join(parts)


def find_model(
    name: str, revision: str | None = None, trust_remote_code: bool = False, cache_dir: str | None = None
) -> ModelSource:
    """Read the configs of the model or adapter that a folder or a hub id names, and refuse one that can't be used."""
    path = Path(name).expanduser()
    if path.is_dir():
        # The path is made absolute, because an adapter records its base and must find it from any working directory.
        name = str(path.resolve())
        _refuse_folder_without_model(Path(name))
    elif name.startswith(("/", "./", "../", "~")) or path.exists():
        raise Refusal(f"The model path {name} is not a folder. Give the folder of a model, or a model's id on the hub.")

    base = name
    base_revision = revision
    adapter = None
    try:
        if find_file(name, "adapter_config.json", revision, cache_dir):
            adapter = PeftConfig.from_pretrained(name, revision=revision, cache_dir=cache_dir)
            base = adapter.base_model_name_or_path
            base_revision = adapter.revision
            if path.is_dir() and _is_absolute_path(base):
                run_folder = Path(name).parent if path.name.startswith("checkpoint-") else Path(name)
                base = _base_as_trained_on(base, run_folder)
            _refuse_missing_base(base, name)
        config = AutoConfig.from_pretrained(
            base, revision=base_revision, cache_dir=cache_dir, trust_remote_code=trust_remote_code
        )
    except Refusal:  # It is a ValueError too, and has its message already.
        raise
    except (OSError, ValueError) as error:
        raise _opening_refusal(error, name, base, is_adapter=adapter is not None) from error

    if config.is_encoder_decoder:
        raise Refusal(
            f"{name} is an encoder-decoder model ({config.model_type}), which isn't supported. Choose a decoder-only "
            "model."
        )
    source = ModelSource(name, revision, base, base_revision, config, adapter, trust_remote_code, cache_dir)
    return with_towers_if_any(source)


def quick_digest(folder: Path) -> str | None:
    """Return a hash of samples of a local model's files, or None if there is no such folder.

    That is enough to tell that the model was trained further, and doesn't read all of its weights.
    """
    if not folder.is_dir():
        return None
    return digest_files(_config_and_weight_files(folder), samples=_QUICK_DIGEST_SAMPLES)


def _refuse_folder_without_model(folder: Path) -> None:
    """Refuse a folder that has no model's config, such as that of a run which isn't finished."""
    if any(folder.glob("*config.json")):
        return
    if any(folder.glob("checkpoint-*")):
        raise Refusal(
            f"The run in {folder} isn't finished, so it has no final model yet. Resume it by running its command "
            "again, or use one of its checkpoint folders as the model."
        )
    raise Refusal(
        f"The folder {folder} has no config.json or adapter_config.json, so it holds no model that transformers can "
        "load. Name the folder of a run, a checkpoint or a merged model."
    )


def _is_absolute_path(base: str | None) -> bool:
    return Path(base or "").is_absolute()


def _base_as_trained_on(base: str, run_folder: Path) -> str:
    """Return the folder that has the weights on which a run's adapter was trained.

    That is `base`, unless that model has been changed or removed since, and the run folder has kept its files.
    """
    kept = run_folder / KEPT_BASE_FOLDER
    if kept.is_dir() and quick_digest(kept) != quick_digest(Path(base)):
        return str(kept)
    return base


def _refuse_missing_base(base: str, adapter_name: str) -> None:
    """Refuse an adapter whose base model is a local folder that doesn't exist on this machine."""
    is_missing_folder = _is_absolute_path(base) and not Path(base).is_dir()
    if base == LOCAL_BASE_PLACEHOLDER or is_missing_folder:
        raise Refusal(
            f"The adapter {adapter_name} needs its base model, but the folder {base} is not here. Restore that folder, "
            "or set base_model_name_or_path in the adapter's adapter_config.json to where the base model is now."
        )


def _opening_refusal(error: Exception, name: str, base: str | None, is_adapter: bool) -> Refusal:
    """Turn an error from reading the config of the model `name`, or of its `base`, into a message for the user."""
    if "trust_remote_code" in str(error):
        return Refusal(
            f"The model {base} comes with its own code, which loading it would run. Read that code, and if you trust "
            "it, pass --trust_remote_code."
        )
    model = f"{base}, the base model of {name}" if is_adapter else f"the model {name}"
    if not Path(base or "").is_dir():
        model += " (no folder has that name, so it was looked up on the hub)"
    return Refusal(
        f"Can't open {model}: {str(error).splitlines()[0]}\n"
        "Check the name and --model_revision. For a private or gated model, log in with `hf auth login`."
    )


def with_towers_if_any(source: ModelSource) -> ModelSource:
    """Return the source with `has_towers` set, if it is a multimodal model that is to be loaded with its encoders."""
    config = source.config
    is_multimodal = config.get_text_config() is not config and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not is_multimodal:
        return source
    with_towers = replace(source, has_towers=True)
    # An adapter that was trained on the language model alone has other layer names, and needs that model alone.
    return with_towers if _has_all_adapted_layers(with_towers) else source


def _has_all_adapted_layers(source: ModelSource) -> bool:
    """Return whether the model has every layer that its adapter has LoRA weights for. True if there is no adapter."""
    path = source.file("adapter_model.safetensors") if source.adapter else None
    if path is None:
        return True
    model_layers = {f"base_model.model.{name}" for name, _ in source.skeleton(source.head).named_modules()}
    with safe_open(path, "pt") as file:
        weight_names = file.keys()
    return all(name.partition(".lora_")[0] in model_layers for name in weight_names if ".lora_" in name)


def find_file(name: str, filename: str, revision: str | None, cache_dir: str | None, **options: bool) -> str | None:
    """Return the local path of a file of the folder or hub model `name`, or None if it has no such file."""
    return cached_file(
        name, filename, revision=revision, cache_dir=cache_dir, _raise_exceptions_for_missing_entries=False, **options
    )


def _config_and_weight_files(folder: Path) -> list[Path]:
    patterns = ("config.json", "*.safetensors", "*model*.bin")
    return sorted(path for pattern in patterns for path in folder.glob(pattern))


def _cached_commit(name: str, revision: str | None, cache_dir: str | None) -> str | None:
    """Return the commit at which the cache has a hub model. For a folder or an uncached model, return `revision`."""
    if Path(name).is_dir():
        return revision
    for filename in ("adapter_config.json", "config.json"):
        cached = try_to_load_from_cache(name, filename, cache_dir, revision)
        if isinstance(cached, str):
            return Path(cached).parent.name  # The cache keeps a file as snapshots/COMMIT/FILENAME.
    return revision
