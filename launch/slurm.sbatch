#!/usr/bin/env bash
# Usage, from the checkout: sbatch launch/slurm.sbatch RECIPE [KEY=VALUE ...]
# Before the time limit, SIGUSR1 makes the job save, go back into the queue, and resume.
# scancel and preemption send SIGTERM: the job saves and ends. Slurm itself requeues one that it preempted.
#SBATCH --job-name=stillhouse
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180
set -uo pipefail
"${PYTHON:-python3}" launch/launcher.py install && source .venv/bin/activate || exit

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=150  # seconds for the ranks to finish their step and save
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
    --config_file "${CONFIG:-accelerate_configs/multi_node.yaml}" \
    --num_machines "$SLURM_NNODES" --num_processes "$((SLURM_NNODES * ${SLURM_GPUS_ON_NODE:-1}))" \
    --main_process_ip "$head" --main_process_port "${PORT:-$((20000 + SLURM_JOB_ID % 10000))}" \
    trainer/main.py "$@" &
step=$!

save_and_stop() {
    trap '' TERM USR1
    scancel --signal=TERM "$SLURM_JOB_ID"  # the launchers; srun itself would answer SIGTERM by killing them
    wait "$step"
}
trap 'save_and_stop; scontrol requeue "$SLURM_JOB_ID"; exit 0' USR1
trap 'save_and_stop; exit 143' TERM
wait "$step"
