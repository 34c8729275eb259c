"""recipe.json: what the commands after training need to know of a model, wherever it was copied."""

from pathlib import Path
from typing import Any

from recipes.config.arguments import ModelArguments
from recipes.config.settings import Settings
from recipes.files import write_json
from recipes.run.folder import FORMAT_VERSION, read_versioned
from trainers.origin import Origin

ABOUT_FILE = "recipe.json"
_BASE_LOADING = ("dtype", "load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type", "use_bnb_nested_quant")


def write_about(folder: Path, settings: Settings, prompt_format: str, reference: Origin, weights: str) -> None:
    """`weights` is the reference's `identity()`."""
    about = {"format_version": FORMAT_VERSION, "recipe": settings.recipe.name, "prompt_format": prompt_format}
    if settings.model.use_peft:
        about["base"] = {name: settings.get(name) for name in _BASE_LOADING}
    if settings.recipe.has_reference:
        about |= {"reference": reference.name, "reference_revision": reference.revision, "reference_weights": weights}
    write_json(folder / ABOUT_FILE, about)


def read_about(origin: Origin) -> dict[str, Any]:
    """Empty for a model that these recipes didn't train."""
    return read_versioned(Path(path)) if (path := origin.file(ABOUT_FILE)) else {}


def as_trained(origin: Origin, dtype: str | None = None) -> ModelArguments:
    """Options that load an adapter's base as it was loaded for training."""
    base = read_about(origin).get("base", {}) if origin.adapter else {}
    return ModelArguments(**{"dtype": "float32", **base, **({"dtype": dtype} if dtype else {})}, use_peft=True)
