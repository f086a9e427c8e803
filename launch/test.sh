#!/usr/bin/env bash
# Usage: launch/test.sh [PYTEST ARGS]
set -euo pipefail
source "$(dirname "$0")/setup.sh" "[test]"
cd "$root"

ruff check .
ruff format --check .
mypy
pytest -n 2 --dist loadfile "$@"
