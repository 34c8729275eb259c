# accelerate: keep a complete copy of the model on each GPU (DDP). Not run by the project.
compute_environment: LOCAL_MACHINE
num_machines: 1
distributed_type: MULTI_GPU
num_processes: 8  # the number of GPUs
