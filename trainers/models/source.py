"""What a `--model_name_or_path` names, found out without loading any weights."""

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

LOCAL_BASE = "./local-model"  # what a published adapter says in place of its base's path
KEPT_BASE = Path(".recipes", "base")  # in an adapter's run folder: links to the files of a base that may be replaced


@dataclass(frozen=True)
class ModelSource:
    """A model, or an adapter together with the model that it adapts."""

    name: str
    revision: str | None
    base: str  # `name`, unless that is an adapter
    base_revision: str | None
    config: PreTrainedConfig
    adapter: PeftConfig | None
    trust_remote_code: bool
    cache_dir: str | None
    has_towers: bool = False  # for images or sound, which are loaded too

    def auto_class(self, head: Head) -> type[AutoModel]:
        """For some checkpoints with a tower, `AutoModelForCausalLM` is the language model alone, under other names."""
        if head is LM_HEAD and self.has_towers:
            return AutoModelForImageTextToText
        return getattr(transformers, head.auto_class_name)

    @property
    def head(self) -> Head:
        if self.adapter is not None:
            gives_score = self.adapter.task_type == "SEQ_CLS"
        else:
            gives_score = any(name.endswith("ForSequenceClassification") for name in self.config.architectures or ())
        return SCORE_HEAD if gives_score else LM_HEAD

    @property
    def positions(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def vocab_size(self) -> int:
        return self.config.get_text_config().vocab_size

    def commit(self) -> str | None:
        return _commit(self.name, self.revision, self.cache_dir)

    @cached_property
    def base_digest(self) -> str | None:
        return quick_digest(Path(self.base))

    def file(self, filename: str) -> str | None:
        return _find(self.name, filename, self.revision, self.cache_dir)

    def base_file(self, filename: str, may_download: bool = True) -> str | None:
        return _find(self.base, filename, self.base_revision, self.cache_dir, local_files_only=not may_download)

    def copy_file(self, filename: str, folder: Path) -> None:
        """The model's own or else its base's, if either has one."""
        path = self.file(filename) or self.base_file(filename)
        if path:
            shutil.copyfile(path, folder / filename)

    def skeleton(self, head: Head) -> PreTrainedModel:
        """The architecture on the meta device."""
        try:
            with torch.device("meta"), zero3_init_disabled():
                config = type(self.config).from_dict(self.config.to_dict())
                return self.auto_class(head).from_config(config, trust_remote_code=self.trust_remote_code)
        except ValueError as error:
            kind = f"{head.description} of type {self.config.model_type}"
            raise Refusal(f"{self.name}: transformers has no {kind}.") from error

    def identity(self) -> str:
        """Changes when the weights do: a hub model's commit, or a digest of a folder's files."""
        parts = []
        for name, revision in dict.fromkeys([(self.base, self.base_revision), (self.name, self.revision)]):
            if Path(name).is_dir():
                parts.append(digest_files(_weight_files(Path(name))))
            else:
                parts.append(f"{name}@{_commit(name, revision, self.cache_dir)}")
        return " + ".join(parts)


def find_model(
    name: str, revision: str | None = None, trust_remote_code: bool = False, cache_dir: str | None = None
) -> ModelSource:
    path = Path(name).expanduser()
    if path.is_dir():
        name = str(path.resolve())  # an adapter records its base, and must find it from any working directory
        if not any(path.glob("*config.json")) and any(path.glob("checkpoint-*")):
            raise Refusal(f"The run in {name} isn't finished. Finish it, or name one of its checkpoint folders.")
    elif name.startswith(("/", "./", "../", "~")) or path.exists():
        raise Refusal(f"{name} is not a folder. Give a model's folder or its hub id.")
    base, base_revision, adapter = name, revision, None
    try:
        if _find(name, "adapter_config.json", revision, cache_dir):
            adapter = PeftConfig.from_pretrained(name, revision=revision, cache_dir=cache_dir)
            base, base_revision = adapter.base_model_name_or_path, adapter.revision
            if path.is_dir() and Path(base or "").is_absolute():
                base = base_or_kept(base, Path(name).parent if path.name.startswith("checkpoint-") else Path(name))
            if base == LOCAL_BASE or (Path(base or "").is_absolute() and not Path(base).is_dir()):
                raise Refusal(
                    f"{base}, the base model of {name}, is not here. Restore it, or write its new place into the "
                    "adapter's adapter_config.json."
                )
        config = AutoConfig.from_pretrained(
            base, revision=base_revision, cache_dir=cache_dir, trust_remote_code=trust_remote_code
        )
    except Refusal:
        raise
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise Refusal(f"{base} comes with its own code. Read it, then pass --trust_remote_code.") from error
        what = f"{base}, the base model of {name}" if adapter else f"the model {name}"
        if not Path(base or "").is_dir():
            what += " (no folder has that name, so the hub was asked)"
        raise Refusal(
            f"Can't open {what}: {str(error).splitlines()[0]}\n"
            "Check the name and --model_revision; a private or gated model needs `hf auth login`."
        ) from error
    if config.is_encoder_decoder:
        raise Refusal(f"{name} is an encoder-decoder model ({config.model_type}). Choose a decoder-only model.")
    source = ModelSource(name, revision, base, base_revision, config, adapter, trust_remote_code, cache_dir)
    if config.get_text_config() is config or type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return source
    with_towers = replace(source, has_towers=True)
    return with_towers if _adapter_fits(with_towers) else source


def base_or_kept(base: str, run: Path) -> str:
    """The weights that the run's adapter was trained on, where `base` has gone or changed since."""
    kept = run / KEPT_BASE
    return str(kept) if kept.is_dir() and quick_digest(kept) != quick_digest(Path(base)) else base


def quick_digest(folder: Path) -> str | None:
    """Enough to tell that a local model was trained further."""
    return digest_files(_weight_files(folder), samples=16) if folder.is_dir() else None


def _adapter_fits(source: ModelSource) -> bool:
    """One that was trained on the language model alone names its layers otherwise."""
    path = source.file("adapter_model.safetensors") if source.adapter else None
    if path is None:
        return True
    layers = {f"base_model.model.{name}" for name, _ in source.skeleton(source.head).named_modules()}
    with safe_open(path, "pt") as file:
        return all(key.partition(".lora_")[0] in layers for key in file.keys() if ".lora_" in key)  # noqa: SIM118


def _find(name: str, filename: str, revision: str | None, cache_dir: str | None, **options: bool) -> str | None:
    return cached_file(
        name, filename, revision=revision, cache_dir=cache_dir, _raise_exceptions_for_missing_entries=False, **options
    )


def _weight_files(folder: Path) -> list[Path]:
    return sorted(path for pattern in ("config.json", "*.safetensors", "*model*.bin") for path in folder.glob(pattern))


def _commit(name: str, revision: str | None, cache_dir: str | None) -> str | None:
    if Path(name).is_dir():
        return revision
    for filename in ("adapter_config.json", "config.json"):
        cached = try_to_load_from_cache(name, filename, cache_dir, revision)
        if isinstance(cached, str):
            return Path(cached).parent.name
    return revision
