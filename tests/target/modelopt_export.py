"""Has ModelOpt quantise and export a target in each of its forms. It patches transformers, so it is a script."""

import copy
import sys
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

source, out, *forms = sys.argv[1:]
tokens = torch.randint(0, 256, (2, 16), generator=torch.Generator().manual_seed(0))
for form in forms:
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, use_kernels=False)
    mtq.quantize(model, copy.deepcopy(getattr(mtq, f"{form}_CFG")), lambda model: model(tokens))
    # Exporting rescales the layers that share an input, and this one shares none.
    linear = model.model.layers[0].mlp.down_proj
    if form.startswith("NVFP4"):
        # Its simulation needs a GPU.
        packed, scale, overall = NVFP4QTensor.quantize(linear.weight.data, 16)
        weight = packed.dequantize(scale=scale, double_scale=overall, block_sizes={-1: 16})
    else:
        weight, smoothing = linear.weight_quantizer(linear.weight).detach(), linear.input_quantizer.pre_quant_scale
        weight = weight if smoothing is None else weight * smoothing
    export_hf_checkpoint(model, export_dir=Path(out, form))
    save_file({"weight": weight.contiguous()}, Path(out, f"{form}.safetensors"))
