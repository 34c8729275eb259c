# grpo: reward SmolLM2-135M-Instruct for adding two numbers correctly.
# docs/results.md has this run's results, and says where its data comes from.
recipe: grpo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: data/sums  # made by `python examples/make_sums.py data/sums`
dataset_eval_split: validation
reward_funcs: [exact_match]
num_generations: 8
max_completion_length: 16
per_device_train_batch_size: 32  # This counts answers, so a batch has four prompts.
use_peft: true
learning_rate: 4.0e-4
max_steps: 40
eval_steps: 20
output_dir: outputs/grpo_sums
