# accelerate: QLoRA with FSDP2. Pass --load_in_4bit --bnb_4bit_quant_storage bfloat16 to the recipe.
compute_environment: LOCAL_MACHINE
num_machines: 1
distributed_type: FSDP
num_processes: 8  # the number of GPUs
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_offload_params: false
  fsdp_state_dict_type: FULL_STATE_DICT  # so that each checkpoint is a plain model folder too
  fsdp_cpu_ram_efficient_loading: false  # each process quantizes the weights as it loads them
