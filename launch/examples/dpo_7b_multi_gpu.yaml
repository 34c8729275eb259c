# dpo: train all weights of a 7B model on 8 GPUs, with fsdp2.yaml or zero3.yaml. Not run by the project.
recipe: dpo
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
dataset_name: HuggingFaceH4/ultrafeedback_binarized
dataset_train_split: train_prefs
dataset_eval_split: test_prefs
max_length: 2048
learning_rate: 5.0e-7
num_train_epochs: 1
lr_scheduler_type: cosine
warmup_steps: 0.1
per_device_train_batch_size: 2
gradient_accumulation_steps: 8
eval_steps: 100
output_dir: outputs/dpo_7b
