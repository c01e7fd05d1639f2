# Eight GPUs of 80 GB, five to three. docs/recipes.md says what the recipe chooses.
output_dir: runs/qwen3.6-27b
deepspeed: zero1.json
recipe: tuned
target:
  model: Qwen/Qwen3.6-27B
data:
  train: responses.jsonl  # from `ds-dflash generate`
  template_args: {enable_thinking: false}  # as it will be served
drafter:
  variant: dflash2  # for vLLM, SGLang and llama.cpp; transformers serves only `dflash`
  # The target's heads of 256 would take a slower attention kernel.
  num_heads: 32
  num_kv_heads: 8
  head_dim: 128
warmup:
  order: leaders
