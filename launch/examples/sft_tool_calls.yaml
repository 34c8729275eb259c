# sft: teach SmolLM2-135M-Instruct to call tools, and when not to call one.
# docs/results.md has this run's results, and says where its data comes from.
recipe: sft
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: data/tool_calls/train.jsonl
use_peft: true
learning_rate: 1.0e-3
num_train_epochs: 2
output_dir: outputs/sft_tool_calls
