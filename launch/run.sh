#!/usr/bin/env bash
# Usage: launch/run.sh [--config NAME] [ARGS]
# Runs `accelerate launch trainer/main.py ARGS` with accelerate_configs/NAME.yaml, or with the file NAME.
# The default is cpu, single_gpu or multi_gpu, by the number of GPUs.
set -euo pipefail
source "$(dirname "$0")/setup.sh" "[diffusers]"

case "${1:-}" in
    --config) config=${2:?--config needs a name}; shift 2 ;;
    --config=*) config=${1#*=}; shift ;;
    *) config=$(python -m stillhouse.engine.cards) ;;
esac
file=$config
[ -f "$file" ] || file="$root/accelerate_configs/${config%.yaml}.yaml"
if [ ! -f "$file" ]; then
    echo "error: no config named $config; choose from:" $(basename -s .yaml "$root"/accelerate_configs/*.yaml) >&2
    exit 2
fi
if [ "$config" = cpu ]; then  # the launcher would choose as many, and warn that it had
    cores='import os, psutil; print(min(len(os.sched_getaffinity(0)), max(psutil.cpu_count(False) or 0, 2)))'
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$(python -c "$cores")}
fi
# This is `accelerate launch`, but that exits with 130 after Ctrl-C, and a shell's loop stops only for the signal itself.
launch='
from accelerate.commands.launch import main
from stillhouse.commands.exits import ending_by_signal
with ending_by_signal():
    main()'
exec python -P -c "$launch" --quiet --config_file "$file" "$root/trainer/main.py" "$@"
