# accelerate: train on one GPU. Not run by the project.
compute_environment: LOCAL_MACHINE
num_machines: 1
distributed_type: 'NO'
num_processes: 1
