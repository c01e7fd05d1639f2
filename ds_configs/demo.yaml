# A few minutes on two CPU cores. launch/demo.sh runs it.
output_dir: runs/demo
deepspeed: zero1.json
recipe: tuned
target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: demo/chats.jsonl
  row_tokens: 320
  anchors_per_row: 128
drafter:
  num_layers: 1
  block_size: 4
  target_layer_ids: [1, 14, 27]
loss:
  ce: 1  # alone, it spares the CPU the target's last layers and head
train:
  max_steps: 60
  rows_per_step: 3
  precision: fp32  # most CPUs are slow in bf16
  log_every_steps: 5
compile:
  backend: none  # inductor would need a C++ compiler, and takes longer than it saves here
checkpoint:
  every_steps: 30
