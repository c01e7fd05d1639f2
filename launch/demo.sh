#!/usr/bin/env bash
# Install, then go from prompts to a measured drafter on 5 + 3 CPU ranks. Arguments are section.key=value overrides.
set -euo pipefail
source "$(dirname "$0")/setup.sh" .
export DS_ACCELERATOR=cpu
SECONDS=0

deepspeed --quiet --num_gpus 8 --master_port "${MASTER_PORT:-29500}" launch/train.py --config ds_configs/demo.yaml "$@"

echo "The demo's prompts are all of one narrow kind, which is why minutes are enough. Varied ones need far more."
echo "It took $SECONDS s after the install. To see its metrics: .venv/bin/mlflow ui"
