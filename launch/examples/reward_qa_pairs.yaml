# reward: SmolLM2-135M learns people's preferences among answers. Its results are in docs/results.md.
recipe: reward
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dataset_name: data/qa_pairs
chat_template: chatml
max_length: 1536  # no prompt is cut, as each opens with its question
# The file keeps a prompt's pairs together. In that order they share a batch, which computes their prompt once.
train_sampling_strategy: sequential
activation_checkpointing: false  # the memory estimate doesn't count on that sharing
max_eval_samples: 24
use_peft: true
learning_rate: 5.0e-4
warmup_steps: 10
max_steps: 110
per_device_train_batch_size: 16
output_dir: outputs/reward_qa_pairs
