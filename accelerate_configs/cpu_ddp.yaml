# Two ranks of DDP on the CPU. MULTI_CPU would start a single process, so this says MULTI_GPU.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
use_cpu: true
num_processes: 2
