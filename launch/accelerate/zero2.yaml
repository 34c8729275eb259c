# accelerate: shard the gradients and the optimizer's state (DeepSpeed ZeRO-2). Needs the deepspeed extra.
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
  zero_stage: 2
