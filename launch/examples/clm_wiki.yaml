# clm: continue the pretraining of SmolLM2-135M on long articles.
# docs/results.md has this run's results, and says where its data comes from.
recipe: clm
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dataset_name: data/formats/wiki.txt
eval_fraction: 0.2
max_length: 512
use_peft: true
learning_rate: 5.0e-4
warmup_steps: 5
max_steps: 80
per_device_train_batch_size: 2
output_dir: outputs/clm_wiki
