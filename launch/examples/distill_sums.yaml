# distill: teach SmolLM2-135M sums, with the model of grpo_sums.yaml as its teacher.
# Run grpo_sums.yaml first. The student never sees a reference answer.
# docs/results.md has this run's results, and says where its data comes from.
recipe: distill
model_name_or_path: HuggingFaceTB/SmolLM2-135M
teacher_model_name_or_path: outputs/grpo_sums
dataset_name: data/sums  # made by `python examples/make_sums.py data/sums`
dataset_eval_split: validation
max_completion_length: 16
per_device_train_batch_size: 16
use_peft: true
learning_rate: 1.0e-3
max_steps: 32
eval_steps: 16
output_dir: outputs/distill_sums
