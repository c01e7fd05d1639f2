# One GPU, or eight. GSM8K's questions are in grade_school_math/data of https://github.com/openai/grade-school-math:
#   head -n 7000 train.jsonl > gsm8k.jsonl
output_dir: runs/gsm8k
recipe: tuned
target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  prompts: gsm8k.jsonl  # its answers are not used
  row_tokens: 24576  # so small a model keeps a GPU busy only with long rows
  anchors_per_row: 6144
generate:
  max_new_tokens: 256
  context_tokens: 512
drafter:
  variant: dflash2
  num_layers: 3
  block_size: 8
train:
  epochs: 3
  log_every_steps: 25
warmup:
  order: leaders
