"""The list of commands, each with its line in `recipes --help`.

The command NAME is the module `recipes/NAME.py`, which has a function `main`. A recipe's module also has a `RECIPE`.
"""

RECIPES = {
    "sft": "train on prompts with good answers, or on chats (supervised fine-tuning)",
    "dpo": "train on preference pairs (direct preference optimization)",
    "kto": "train on answers that are labelled good or bad (Kahneman-Tversky optimization)",
    "reward": "train a reward model on preference pairs",
    "clm": "train on documents (continued pretraining)",
    "grpo": "reinforcement learning from rewards (group relative policy optimization)",
    "rloo": "reinforcement learning from rewards (REINFORCE leave-one-out)",
    "distill": "train a model to imitate a teacher model on your prompts (on-policy distillation)",
}
COMMANDS = RECIPES | {
    "evaluate": "measure and compare models on a data set",
    "report": "write one HTML page that compares runs or evaluations, and shows each model's mistakes",
    "runs": "list the runs in a folder, with their scores and the settings that differ",
    "generate": "answer a file of prompts, or score answers with a reward model",
    "chat": "talk to a model in the terminal",
    "serve": "answer HTTP requests with a model, through OpenAI's API and /predict",
    "audit": "find duplicates, leaks and likely wrong labels in a data set",
    "synthesize": "have a model write questions and answers from your documents",
    "sweep": "train with several values of some settings, and find the best run",
    "merge": "merge a LoRA adapter into its base, to get a standalone model",
    "export": "convert a model for llama.cpp or Ollama, and check its answers there",
    "push": "upload a finished run or a merged model to the Hugging Face Hub",
    "launch": "list and copy the bundled accelerate configs, Slurm scripts and example settings",
    "demo": "fine-tune a small model on the bundled sample",
}
