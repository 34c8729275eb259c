# reward: SmolLM2-135M learns people's preferences among answers. It has no recorded results.
recipe: reward
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dataset_name: data/qa_pairs
chat_template: chatml
max_length: 1536  # no prompt is cut, as each opens with its question
max_eval_samples: 24
use_peft: true
learning_rate: 2.0e-4
max_steps: 40
per_device_train_batch_size: 2
output_dir: outputs/reward_qa_pairs
