#!/usr/bin/env bash
# Usage: launch/test.sh [PYTEST ARGS]
set -euo pipefail
source "$(dirname "$0")/setup.sh" "[test]"
cd "$root"

ruff check .
ruff format --check .
mypy
python -m compileall -q trainer  # once, instead of in each process that a test starts
# Tests often wait for a disk or a rank, so three workers keep two cores busy.
pytest -n 3 --dist loadfile "$@"
