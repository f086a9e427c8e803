#!/usr/bin/env bash
# Usage: launch/test.sh [PYTEST ARGS]
exec "${PYTHON:-python3}" "$(dirname "$0")/launcher.py" test "$@"
