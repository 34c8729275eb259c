# sft: train on Banking77's intents, mixed with the base model's own answers so that it forgets less.
# docs/guides/forgetting.md says how own_answers.jsonl is made, and docs/results.md has this run's results.
recipe: sft
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_mixture:
  datasets:
    - {id: data/banking77_small/train.csv, weight: 1.0}
    - {id: data/own_answers.jsonl, weight: 1.0}
map: examples/intents.py:to_chat
use_peft: true
learning_rate: 1.0e-3
num_train_epochs: 5
output_dir: outputs/mixed
