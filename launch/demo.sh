#!/usr/bin/env bash
# Install, train a small drafter on 5 + 3 CPU ranks, and measure it. Arguments are section.key=value overrides.
set -euo pipefail
source "$(dirname "$0")/setup.sh" .
export DS_ACCELERATOR=cpu
SECONDS=0

deepspeed --quiet --num_gpus 8 --master_port "${MASTER_PORT:-29500}" launch/train.py \
  --config ds_configs/demo.yaml "$@" output_dir=runs/demo

echo "Decoding held-out prompts with and without the drafter ..."
ds-dflash eval --target HuggingFaceTB/SmolLM2-135M-Instruct --drafter runs/demo/drafter \
  --prompts demo/held_out.jsonl --max-new-tokens 48 --device cpu
echo "The demo took $SECONDS s after the install. To see its metrics: .venv/bin/mlflow ui"
