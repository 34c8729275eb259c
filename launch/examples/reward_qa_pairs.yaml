# reward: train SmolLM2-135M as a reward model, on pairs of answers that people ranked.
# docs/results.md has this run's results, and says where its data comes from.
recipe: reward
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dataset_name: data/qa_pairs
chat_template: chatml
train_sampling_strategy: group_by_prompt
max_train_samples: 288
sample_rows: first  # A random sample would take only some of each prompt's pairs.
eval_fraction: 0.1  # These held-out train rows choose the best epoch, so the test split stays unseen.
max_eval_samples: 80
eval_strategy: epoch
load_best_model_at_end: true
metric_for_best_model: accuracy
use_peft: true
learning_rate: 5.0e-4
warmup_steps: 5
num_train_epochs: 3
per_device_train_batch_size: 16
output_dir: outputs/reward_qa_pairs
