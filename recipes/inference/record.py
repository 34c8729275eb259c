"""recipe.json: what later stages and commands need to know of a model, wherever it was copied."""

from pathlib import Path
from typing import Any

from recipes.config.arguments import ModelArguments
from recipes.config.settings import Settings
from recipes.files import FORMAT_VERSION, read_versioned, write_json
from trainers.models.source import ModelSource
from trainers.runtime.console import notice

ABOUT_FILE = "recipe.json"
QUANTIZATION = ("load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type", "use_bnb_nested_quant")


def write_about(
    folder: Path, settings: Settings, prompt_format: str, origin: ModelSource, reference: dict[str, Any]
) -> None:
    about = {
        "format_version": FORMAT_VERSION,
        "recipe": settings.recipe.name,
        "prompt_format": prompt_format,
        "max_length": settings.get("max_length"),
    }
    if settings.model.use_peft:
        about["base"] = {name: settings.get(name) for name in ("dtype", *QUANTIZATION)}
        about["base_weights"] = origin.base_digest()
    write_json(folder / ABOUT_FILE, about | reference)


def read_about(origin: ModelSource) -> dict[str, Any]:
    """Empty for a model that these recipes didn't train."""
    return read_versioned(Path(path)) if (path := origin.file(ABOUT_FILE)) else {}


def as_trained(origin: ModelSource, dtype: str | None = None) -> ModelArguments:
    """Options that load an adapter's base as it was loaded for training. It says so if that base has changed."""
    about = read_about(origin) if origin.adapter else {}
    if about.get("base_weights") and about["base_weights"] != origin.base_digest():
        notice(f"the weights in {origin.base} have changed since {origin.name} was trained: its outputs will differ")
    options = {"dtype": "float32", **about.get("base", {}), **({"dtype": dtype} if dtype else {})}
    return ModelArguments(**options, use_peft=True)
