# ZeRO-2, one rank per visible GPU, with the optimizer in host memory: the config for a 6 GB card.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
use_cpu: false
num_processes: auto
deepspeed_config:
  deepspeed_config_file: ds_configs/zero2_offload.json
