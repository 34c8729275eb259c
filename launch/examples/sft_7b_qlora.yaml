# sft: train a 7B model with QLoRA on one GPU. Not run by the project.
recipe: sft
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
dataset_name: HuggingFaceH4/ultrachat_200k
dataset_train_split: train_sft
dataset_eval_split: test_sft[:500]
max_length: 2048
use_peft: true
load_in_4bit: true
use_bnb_nested_quant: true
num_train_epochs: 1
lr_scheduler_type: cosine
warmup_steps: 0.03
per_device_train_batch_size: 4
gradient_accumulation_steps: 4
eval_steps: 1000
output_dir: outputs/sft_7b_qlora
