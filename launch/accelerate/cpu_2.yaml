# accelerate: two CPU processes (DDP over gloo). Run by the tests.
compute_environment: LOCAL_MACHINE
num_machines: 1
# MULTI_CPU starts one process unless MPI does the launching. With no GPU in sight, this starts two on the CPU.
distributed_type: MULTI_GPU
num_processes: 2
gpu_ids: '-1,-1'
