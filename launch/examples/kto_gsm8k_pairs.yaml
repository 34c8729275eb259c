# kto: train the adapter of sft_gsm8k.yaml further, on good and bad answers. Run that config first.
# Each preference pair in the data is split into one good and one bad answer.
# docs/results.md has this run's results, and says where its data comes from.
recipe: kto
model_name_or_path: outputs/sft_gsm8k
dataset_name: data/gsm8k_pairs
max_eval_samples: 32
use_peft: true
learning_rate: 1.0e-4
warmup_steps: 5
max_steps: 80
per_device_train_batch_size: 8
eval_steps: 40
output_dir: outputs/kto_gsm8k_pairs
