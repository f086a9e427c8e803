# ZeRO-2, one rank per visible GPU: gradients and optimizer state are split between the cards.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
use_cpu: false
num_processes: auto
deepspeed_config:
  deepspeed_config_file: ds_configs/zero2.json
