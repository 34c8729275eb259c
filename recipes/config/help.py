"""A command's `--help`, which lists its most used settings. `--help-all` lists every one."""

import textwrap
from collections.abc import Mapping, Sequence

from recipes.config.values import description_of, fields_of

# The help text of each listed setting. None stands for the help text of its dataclass field. The libraries' settings
# need a text here, since their dataclasses take seconds to import.
Descriptions = Mapping[str, str | None]

TRAINING_FLAGS: dict[str, Descriptions] = {
    "Required": {
        "model_name_or_path": "A hub id or a folder. It may be a model, an adapter, an earlier run or a checkpoint.",
        "dataset_name": None,
        "output_dir": "The folder for checkpoints and results. Run the same command again to resume.",
    },
    "Data": {
        "eval_dataset_name": None,
        "eval_fraction": None,
        "dataset_train_split": None,
        "columns": None,
        "map": None,
        "chat_template": None,
        "prompt_template": None,
        "answer_columns": None,
        "system_prompt": None,
        "system_prompt_file": None,
        "max_length": "The maximum number of tokens in an example. The default is the model's context length.",
        "max_train_samples": None,
        "sanity_check": None,
        "streaming": None,
        "dry_run": None,
        "dump_tokens": None,
    },
    "Training": {
        "use_peft": "Train a LoRA adapter on all linear layers, instead of the whole model.",
        "lora_r": "The rank of the LoRA adapter (default: 16).",
        "load_in_4bit": "Quantize the frozen weights to 4 bits (QLoRA). --load_in_8bit uses 8 bits.",
        "learning_rate": "The peak learning rate. The default depends on the recipe, and on --use_peft.",
        "num_train_epochs": "The number of passes over the data (default: 3). --max_steps sets a number of steps.",
        "per_device_train_batch_size": "The number of examples in a forward pass on each device (default: 8).",
        "gradient_accumulation_steps": "The number of forward passes in an optimizer step (default: 1).",
        "eval_steps": "Evaluate every N steps. By default, the model is evaluated only before and after training.",
        "metrics": None,
        "early_stopping_patience": None,
    },
    "Results": {
        "save_steps": "Save a checkpoint every N steps (default: a tenth of the run, from 10 to 500 steps).",
        "overwrite_output_dir": None,
        "merge_adapter": None,
        "push_to_hub": "Upload the result to the Hugging Face Hub, to the private repository --hub_model_id.",
    },
}
_LINE_WIDTH = 110
_FLAG_COLUMN_WIDTH = 33


def exit_if_help_is_asked(argv: Sequence[str], help_text: str) -> None:
    if "-h" in argv or "--help" in argv:
        print(help_text)
        raise SystemExit(0)


def short_help(
    usage: str, summary: str, example: str, classes: tuple[type, ...], sections: Mapping[str, Descriptions], footer: str
) -> str:
    """Return the text of --help. `sections` has the settings to list, under their headings."""
    paragraphs = [f"usage: recipes {usage}", summary, f"Example:\n  recipes {example}"]
    for heading, descriptions in sections.items():
        paragraphs.append("\n".join([f"{heading}:", *_flag_lines(descriptions, classes)]))
    paragraphs.append(footer)
    return "\n\n".join(paragraphs).rstrip()


def _flag_lines(descriptions: Descriptions, classes: tuple[type, ...]) -> list[str]:
    """Return the wrapped --help entry of each flag. A description of None stands for the field's own help."""
    fields = fields_of(classes)
    lines = []
    for name, description in descriptions.items():
        if description is None and name not in fields:  # Not every recipe has --metrics, for example.
            continue
        text = description or description_of(fields[name]) or "A setting of this recipe."
        flag = f"  --{name}".ljust(_FLAG_COLUMN_WIDTH)
        lines.append(textwrap.fill(text, _LINE_WIDTH, initial_indent=flag, subsequent_indent=" " * _FLAG_COLUMN_WIDTH))
    return lines
