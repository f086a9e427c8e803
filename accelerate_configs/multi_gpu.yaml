# DDP, one rank per visible GPU.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
use_cpu: false
num_processes: auto
