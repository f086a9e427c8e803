# ZeRO-2 over several machines. Start it on each with --machine_rank and --main_process_ip, and with
# --num_machines and --num_processes (the total) where they differ. launch/slurm.sbatch does that.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
use_cpu: false
num_machines: 2
num_processes: 2
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
deepspeed_config:
  deepspeed_config_file: ds_configs/zero2.json
  deepspeed_multinode_launcher: standard
