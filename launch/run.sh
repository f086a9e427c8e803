#!/usr/bin/env bash
# Usage: launch/run.sh [--config NAME] [ARGS]
# Runs `accelerate launch -m stillhouse ARGS` with accelerate_configs/NAME.yaml, or with the file NAME.
# The default is cpu, single_gpu or multi_gpu, by the number of GPUs.
exec "${PYTHON:-python3}" "$(dirname "$0")/launcher.py" run "$@"
