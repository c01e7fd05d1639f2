# Minutes on two CPU cores, for a narrow workload: demo/README.md describes it. launch/demo.sh runs it.
output_dir: runs/demo
deepspeed: zero1.json
recipe: tuned
target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  check_responses: false  # it has just written them
data:
  prompts: demo/support.jsonl
  eval_share: 0.06
  system: You write emails for customer support.
  row_tokens: 176
  anchors_per_row: 32
generate:
  temperature: 0  # minutes of training pay only in greedy decoding, so serve it that way
  max_new_tokens: 48
  batch_size: 32
drafter:
  num_layers: 1
  block_size: 8
  target_layer_ids: [0, 2, 4]  # training runs the target no further than the last of these
loss:
  ce: 1  # without `kl`, it needs no predictions from the target
train:
  max_steps: 70
  rows_per_step: 3
  precision: fp32  # most CPUs are slow in bf16
compile:
  backend: none  # inductor would need a C++ compiler, and takes longer than it saves here
warmup:
  order: leaders
