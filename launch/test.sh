#!/usr/bin/env bash
# launch/test.sh [--quick] [pytest's arguments]: install, then lint, type-check and test.
# --quick leaves out the slow tests, and installs only if the requirements have changed.
set -euo pipefail
cd "$(dirname "$0")/.."

quick=false
tier=()
if [ "${1:-}" = --quick ]; then
  quick=true
  tier=(-m "not slow")
  shift
fi

requirements=$(cat pyproject.toml launch/setup.sh launch/test.sh | cksum)
installed=.venv/test-requirements.cksum
if $quick && [ -f $installed ] && [ "$(< $installed)" = "$requirements" ]; then
  source .venv/bin/activate
else
  source launch/setup.sh '.[test]'
  # The tests compare with these, but their pins would replace our torch and transformers.
  pip install --quiet --no-deps dflash==0.1.0 speculators==0.9.0 hs-connectors==0.9.0
  # A torch for the CPU has no Triton. It gets a folder of its own, so that only the check of other GPUs sees it.
  pip show --quiet triton 2>/dev/null || [ -d .venv/triton ] || pip install --quiet --target .venv/triton triton==3.7.1
  echo "$requirements" > $installed
fi

ruff check .
ruff format --check .
# mypy uses one core, so it runs beside the tests.
mypy &
type_check=$!
OMP_NUM_THREADS=1 pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder "${tier[@]}" "$@"
wait $type_check
