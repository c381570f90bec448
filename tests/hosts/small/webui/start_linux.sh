#!/usr/bin/env bash
export PYTHONNOUSERSITE=1
unset PYTHONPATH
cd "$(dirname "${BASH_SOURCE[0]}")"
"$HOST_PYTHON" one_click.py "$@"
