# accelerate: shard the weights, gradients and optimizer's state (DeepSpeed ZeRO-3). Needs the deepspeed extra.
compute_environment: LOCAL_MACHINE
num_machines: 1
distributed_type: DEEPSPEED
num_processes: 8  # the number of GPUs
mixed_precision: bf16
deepspeed_config:
  deepspeed_multinode_launcher: standard  # each node starts its own processes, as under Slurm
  offload_optimizer_device: none
  offload_param_device: none
  gradient_accumulation_steps: auto
  gradient_clipping: auto
  zero_stage: 3
  zero3_init_flag: true
  zero3_save_16bit_model: true  # gathers the weights for saving
