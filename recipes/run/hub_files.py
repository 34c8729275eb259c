"""The names of the files that make up a model on the hub. Only files with these names are pushed as a run's model."""

from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from recipes.storage.files import RECORD_FILE
from trainers.models.towers import PROCESSOR_FILES

_MODEL_FILES = (
    "model*.safetensors", "model.safetensors.index.json", "config.json", "adapter_model.safetensors",
    "adapter_config.json", "generation_config.json", "merges.txt", "special_tokens_map.json", "added_tokens.json",
    "chat_template.jinja", RECORD_FILE, "train_results.json", "eval_results.json", "all_results.json",
)  # fmt: skip
_PUBLISHABLE_FILES = (
    *_MODEL_FILES, *PROCESSOR_FILES, "tokenizer*", "*.model", "vocab.*", "modeling_*.py", "configuration_*.py",
    "tokenization_*.py", "README.md", "curves.png",
)  # fmt: skip
# If one of these is left from an earlier model, a visitor would take it for part of the new model or for its results.
_EARLIER_MODEL_FILES = (*_MODEL_FILES, "tokenizer.model", "vocab.json", "pytorch_model*.bin", "adapter_model.bin")

# `from_pretrained` decides what to load by which of these files exist. If one is left from another model, the wrong
# weights or the wrong chat template are loaded.
FILES_THAT_STEER_LOADING = (
    "adapter_config.json", "config.json", "model.safetensors", "model.safetensors.index.json", "chat_template.jinja",
)  # fmt: skip


def publishable_files(folder: Path, names: Iterable[str]) -> dict[str, Path]:
    """Return the path of each named file in `folder` that belongs on the hub, by its name.

    `names` must be files that the run itself wrote, so that no file of the user's is uploaded by accident.
    """
    return {
        name: folder / name
        for name in names
        if _is_top_level_match(name, _PUBLISHABLE_FILES) and (folder / name).is_file()
    }


def includes_weights(names: Iterable[str]) -> bool:
    """Return whether these paths in a repository include a model's or an adapter's weights, outside any folder."""
    return any(_is_top_level_match(name, ["*model*.safetensors"]) for name in names)


def superseded_files(existing: Iterable[str], pushed: Iterable[str]) -> list[str]:
    """Return the `existing` files of a repository that a push makes obsolete without overwriting them.

    Those are the other files in each checkpoint folder that is pushed, and, if weights are pushed, the other files of
    the earlier model. All names are paths in the repository.
    """
    pushed_names = set(pushed)
    pushed_folders = {_first_path_part(name) for name in pushed_names if "/" in name}
    replaces_model = includes_weights(pushed_names)

    superseded = []
    for name in existing:
        is_in_replaced_folder = _first_path_part(name) in pushed_folders
        is_of_replaced_model = replaces_model and _is_top_level_match(name, _EARLIER_MODEL_FILES)
        if name not in pushed_names and (is_in_replaced_folder or is_of_replaced_model):
            superseded.append(name)
    return superseded


def _first_path_part(name: str) -> str:
    return name.partition("/")[0]


def _is_top_level_match(name: str, patterns: Iterable[str]) -> bool:
    """Return whether a path in a repository is outside any folder and matches one of the glob patterns."""
    return "/" not in name and any(fnmatch(name, pattern) for pattern in patterns)
