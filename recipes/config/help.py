"""A recipe's short `--help`."""

from recipes.config.flags import describe_flags
from recipes.recipe import Recipe

_GROUPS: dict[str, dict[str, str | None]] = {
    "Required": {
        "model_name_or_path": "A hub id or a folder: a model, an adapter, an earlier run or a checkpoint.",
        "dataset_name": None,
        "output_dir": "The run folder. Run the same command again to resume.",
    },
    "Data": {
        **dict.fromkeys(("eval_dataset_name", "eval_fraction", "dataset_train_split", "columns", "chat_template")),
        "max_length": "The most tokens in an example (1024).",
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
    },
    "Results": {
        "save_steps": "Save a checkpoint every N steps (a tenth of the run, from 10 to 500).",
        **dict.fromkeys(("overwrite_output_dir", "merge_adapter")),
        "push_to_hub": "Upload the result to the private repository --hub_model_id.",
    },
}


def short_help(recipe: Recipe) -> str:
    groups = _GROUPS | {f"Only in {recipe.name}": recipe.in_short_help}
    return "\n\n".join(
        [
            f"usage: recipes {recipe.name} [--config FILE.yaml] [--name value ...]",
            recipe.summary,
            f"Example:\n  recipes {recipe.name} --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \\\n"
            f"    --dataset_name data.jsonl --eval_fraction 0.05 --use_peft --output_dir outputs/{recipe.name}",
            *(f"{title}:\n{describe_flags(recipe.dataclasses, flags)}" for title, flags in groups.items()),
            f"Every field of {recipe.config.__name__} and of TRL's ModelConfig is a setting too: see --help-all.",
        ]
    )
