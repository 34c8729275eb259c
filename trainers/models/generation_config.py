"""Which fields of a model's generation_config apply when it answers.

The config says where an answer ends, and which tokens it may not contain. Those fields work as in transformers. How the
next token is chosen is the command's decision, so every other field is switched off, and a notice names it.

    {"eos_token_id": [2, 7], "stop_strings": ["Q:"], "suppress_tokens": [5]}      used
    {"top_p": 0.8, "repetition_penalty": 1.05, "num_return_sequences": 3}         off

The config that is saved with a trained model keeps all of its fields.
"""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from weakref import WeakKeyDictionary

from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from trainers.models.endings import end_token_ids
from trainers.models.source import ModelSource
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal

BANNED_TOKEN_FIELDS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids")
USED_FIELDS = ("stop_strings", *BANNED_TOKEN_FIELDS)
_ALWAYS_KEPT = ("eos_token_id", "bos_token_id", "pad_token_id", "use_cache", "transformers_version")
_FILE = "generation_config.json"

_reported_fields: WeakKeyDictionary[PreTrainedModel, set[str]] = WeakKeyDictionary()


def read_generation_config(source: ModelSource) -> GenerationConfig:
    """Return the model's generation_config without loading its weights. An adapter's own overrides its base's."""
    path = source.file(_FILE) or source.base_file(_FILE)
    if path is None:
        return GenerationConfig.from_model_config(source.config)
    try:
        return GenerationConfig.from_dict(json.loads(Path(path).read_bytes()))
    except (ValueError, TypeError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise Refusal(
            f"The generation config {path} can't be used: {reason}. Copy the model's folder, correct the file there, "
            "and use that copy as the model."
        ) from error


def all_end_token_ids(config: GenerationConfig, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return every token that ends an answer: those of the chat template, and then those that `config` names."""
    config_ids = config.eos_token_id
    if config_ids is None:
        config_ids = []
    elif isinstance(config_ids, int):
        config_ids = [config_ids]
    return list(dict.fromkeys([*end_token_ids(tokenizer), *config_ids]))


@contextmanager
def only_generation_fields(model: PreTrainedModel, used: Collection[str] = ()) -> Iterator[None]:
    """Inside the block, unset all fields of the model's generation_config except `used` and its special tokens.

    Passing another config to `generate` wouldn't be enough, since it fills each field that is None from the model's.
    """
    config = model.generation_config
    switched_off = {name: getattr(config, name) for name in _unused_fields(config, used)}
    for name in switched_off:
        setattr(config, name, None)
    try:
        yield
    finally:
        for name, value in switched_off.items():
            setattr(config, name, value)


def report_unused_fields(model: PreTrainedModel, used: Collection[str], purpose: str) -> None:
    """Print a notice that names the model's generation settings that aren't in `used`, each only once for a model.

    `purpose` completes the sentence "... are not used when".
    """
    config = model.generation_config
    reported = _reported_fields.setdefault(model, set())
    names = [name for name in _unused_fields(config, used) if getattr(config, name) and name not in reported]
    if names:
        reported.update(names)
        settings = ", ".join(f"{name}={getattr(config, name)!r}" for name in names)
        notice(f"These settings of the model's generation_config are not used when {purpose}: {settings}.")


def _unused_fields(config: GenerationConfig, used: Collection[str]) -> list[str]:
    """Return the generation_config fields that the model sets and that this package doesn't apply.

    Fields that transformers doesn't know aren't listed, as only the model's own code reads them.
    """
    known = [name for name in vars(GenerationConfig()) if not name.startswith("_")]
    kept = (*used, *_ALWAYS_KEPT)
    return [name for name in known if name not in kept and getattr(config, name, None) is not None]
