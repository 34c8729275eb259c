# clm: SmolLM2-135M reads long articles. It has no recorded results.
recipe: clm
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dataset_name: data/formats/wiki.txt
eval_fraction: 0.1
max_length: 512
use_peft: true
learning_rate: 5.0e-4
max_steps: 30
per_device_train_batch_size: 2
output_dir: outputs/clm_wiki
