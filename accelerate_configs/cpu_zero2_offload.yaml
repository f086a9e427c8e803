# Two ranks of ZeRO-2 with optimizer offload, for a machine with no GPU.
# use_cpu stays false, because true turns DeepSpeed off.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
use_cpu: false
num_processes: 2
deepspeed_config:
  deepspeed_config_file: ds_configs/zero2_offload.json
