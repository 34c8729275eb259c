# accelerate: train with two CPU processes (DDP over gloo). The tests use this config.
compute_environment: LOCAL_MACHINE
num_machines: 1
# MULTI_CPU would start only one process, unless MPI launches it. MULTI_GPU with all GPUs hidden starts two on the CPU.
distributed_type: MULTI_GPU
num_processes: 2
gpu_ids: '-1,-1'
