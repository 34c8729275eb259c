"""Support for multimodal models, whose encoders for images or sound are called towers.

When such a model is trained on text, its towers stay unchanged, and are saved with the result.
"""

from pathlib import Path

from transformers import PreTrainedModel

from trainers.models.source import ModelSource

PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")


def tower_names(model: PreTrainedModel) -> list[str]:
    """Return the module names of a multimodal model's encoders and their projectors, or [] for a text-only model.

    These are the modules that have the same parent as the text decoder.
    """
    names = {module: name for name, module in model.named_modules()}
    decoder = model.get_decoder()
    parent_name = names[decoder].rpartition(".")[0]
    parent = model.get_submodule(parent_name)
    if parent is model:
        return []
    return [names[child] for child in parent.children() if child is not decoder]


def copy_processor(source: ModelSource, folder: Path) -> None:
    """Copy the config files of a multimodal model's processor into a folder. Do nothing for a text-only model."""
    if source.has_towers:
        for filename in PROCESSOR_FILES:
            source.copy_file(filename, folder)
