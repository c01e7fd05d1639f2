# Eight GPUs of 80 GB. docs/recipes.md says what the recipe chooses.
output_dir: runs/qwen3-8b
deepspeed: zero1.json
recipe: tuned
target:
  model: Qwen/Qwen3-8B
data:
  train: responses.jsonl  # from `ds-dflash generate`
  template_args: {enable_thinking: false}  # as it will be served
drafter:
  variant: dflash2  # for vLLM, SGLang and llama.cpp; transformers serves only `dflash`
topology:
  drafter_ranks: 4  # `ds-dflash plan` finds the best split for your GPUs
warmup:
  order: leaders
