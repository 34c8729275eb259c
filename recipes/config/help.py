"""A command's short `--help`."""

import textwrap
from collections.abc import Mapping

from recipes.config.values import fields_of

Descriptions = Mapping[str, str | None]  # by setting; None takes its field's own
TRAINING_FLAGS: dict[str, Descriptions] = {
    "Required": {
        "model_name_or_path": "A hub id or a folder: a model, an adapter, an earlier run or a checkpoint.",
        "dataset_name": None,
        "output_dir": "The run folder. Run the same command again to resume.",
    },
    "Data": {
        **dict.fromkeys(("eval_dataset_name", "eval_fraction", "dataset_train_split", "columns", "chat_template")),
        **dict.fromkeys(("prompt_template", "answer_columns", "system_prompt", "system_prompt_file")),
        "max_length": "The most tokens in an example. By default, what the model has room for.",
        **dict.fromkeys(("max_train_samples", "sanity_check", "streaming", "dry_run", "dump_tokens")),
    },
    "Training": {
        "use_peft": "Train a LoRA adapter on all linear layers, not the whole model.",
        "lora_r": "The adapter's rank (16).",
        "load_in_4bit": "Quantize the frozen weights (QLoRA). There is --load_in_8bit too.",
        "learning_rate": "By default picked for the recipe, and for LoRA or full training.",
        "num_train_epochs": "Passes over the data (3). --max_steps counts optimizer steps instead.",
        "per_device_train_batch_size": "Examples in a forward pass (8).",
        "gradient_accumulation_steps": "Forward passes in an optimizer step (1).",
        "eval_steps": "Also evaluate every N steps, not only before and after.",
        **dict.fromkeys(("metrics", "early_stopping_patience")),
    },
    "Results": {
        "save_steps": "Save a checkpoint every N steps (a tenth of the run, from 10 to 500).",
        **dict.fromkeys(("overwrite_output_dir", "merge_adapter")),
        "push_to_hub": "Upload the result to the private repository --hub_model_id.",
    },
}


def short_help(
    usage: str, summary: str, example: str, classes: tuple[type, ...], groups: Mapping[str, Descriptions], rest: str
) -> str:
    fields, parts = fields_of(classes), [f"usage: recipes {usage}", summary, f"Example:\n  recipes {example}"]
    for title, descriptions in groups.items():
        lines = [f"{title}:"]
        for name, text in descriptions.items():
            if name not in fields:  # a recipe made from another, with settings of its own
                continue
            flag, text = f"  --{name}".ljust(33), text or fields[name].metadata.get("help", "A setting of this recipe.")
            lines.append(textwrap.fill(text, 110, initial_indent=flag, subsequent_indent=" " * 33))
        parts.append("\n".join(lines))
    return "\n\n".join([*parts, rest]).rstrip()
