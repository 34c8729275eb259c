"""The list of commands. Each is the module of its name, with a `main`; a recipe's has a `RECIPE` too."""

RECIPES = {
    "sft": "train on answers (supervised fine-tuning)",
    "dpo": "train on preference pairs (direct preference optimization)",
    "kto": "train on answers with a thumbs up or down (Kahneman-Tversky optimization)",
    "reward": "train a reward model on preference pairs",
    "clm": "train on documents (continued pretraining)",
}
COMMANDS = RECIPES | {
    "evaluate": "compare models on a data set",
    "generate": "answer prompts, or score answers",
    "merge": "turn an adapter into a standalone model",
    "push": "upload a finished run to the hub",
    "launch": "list and copy launcher configs and example settings",
    "demo": "fine-tune a small model on the bundled sample",
}
