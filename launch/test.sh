#!/usr/bin/env bash
# Install, then lint, type-check and test. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/setup.sh" '.[test]'
# The tests compare with these, but their pins would replace our torch and transformers.
pip install --quiet --no-deps dflash==0.1.0 speculators==0.9.0 hs-connectors==0.9.0

ruff check .
ruff format --check .
mypy
OMP_NUM_THREADS=1 pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder "$@"
