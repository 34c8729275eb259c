# sft: train SmolLM2-135M on GSM8K's worked answers.
# docs/results.md has this run's results, and says where its data comes from.
recipe: sft
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dataset_name: data/gsm8k  # a folder with train.jsonl and test.jsonl
chat_template: chatml
max_eval_samples: 32
use_peft: true
learning_rate: 1.0e-3
warmup_steps: 10
max_steps: 130
per_device_train_batch_size: 8
eval_steps: 65
output_dir: outputs/sft_gsm8k
