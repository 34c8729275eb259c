# dpo: train the adapter of sft_gsm8k.yaml further, on preference pairs. Run that config first.
# docs/results.md has this run's results, and says where its data comes from.
recipe: dpo
model_name_or_path: outputs/sft_gsm8k
dataset_name: data/gsm8k_pairs
max_eval_samples: 32
use_peft: true
learning_rate: 1.0e-4
warmup_steps: 5
max_steps: 80
per_device_train_batch_size: 4
eval_steps: 40
output_dir: outputs/dpo_gsm8k_pairs
