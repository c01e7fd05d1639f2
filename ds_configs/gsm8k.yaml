# One GPU, or eight. GSM8K's questions are in grade_school_math/data of https://github.com/openai/grade-school-math:
#   head -n 7000 train.jsonl > gsm8k.jsonl
output_dir: runs/gsm8k
recipe: tuned
target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  prompts: gsm8k.jsonl  # its answers are not used
  row_tokens: 8192
  anchors_per_row: 2048
generate:
  max_new_tokens: 256
  context_tokens: 512
drafter:
  variant: dflash2
  num_layers: 3
  block_size: 8
train:
  epochs: 3
  rows_per_step: 3  # one drafter rank then takes the same steps as three
  log_every_steps: 25
warmup:
  order: leaders
