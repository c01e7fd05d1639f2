"""Has ModelOpt quantise and export a target in each of its forms, and export and run two LiLiCorr drafters.

It patches transformers, so it is a script.
"""

import copy
import sys
from pathlib import Path

import modelopt.torch.quantization as mtq
import modelopt.torch.speculative as mtsp
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM


@torch.no_grad()
def export_lilicorr(source, out, name, **sizes):
    """Beside the export go the inputs of one block, its candidates, and the scores of the steps between them."""
    torch.manual_seed(0)
    layers = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    head = {"candidate_topk": 4, "factor_dim": 20, "num_layers": 2, "num_heads": 4}
    head |= {"mlp_ratio": 2.0, "logit_scale": 8.0, "vector_eps": 1e-4}
    sizes |= layers | {f"lilicorr_{key}": value for key, value in head.items()}
    settings = {"dflash_lilicorr_w_ce": 0.25, "dflash_lilicorr_w_margin": 0.0, "dflash_lilicorr_w_pen": 0.0}
    settings |= {"dflash_block_size": 5, "dflash_mask_token_id": 280, "dflash_use_torch_compile": False}
    sizes |= {"projector_type": "lilicorr", "intermediate_size": 48, "target_layer_ids": [0, 1]}
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, use_kernels=False)
    mtsp.convert(model, [("dflash", settings | {"dflash_architecture_config": sizes})])
    drafter = model.dflash_module.eval()
    for key, weight in drafter.named_parameters():
        weight.add_(torch.randn_like(weight) * (1 if "slot_bias" in key else 0.1))
    model.get_exporter().export(Path(out, name))

    embedding = model.get_input_embeddings()
    features = torch.randn(1, 9, 2 * model.config.hidden_size)
    block = embedding(torch.tensor([[7, 280, 280, 280, 280]]))
    hidden = drafter(block, features, torch.arange(14)[None])[:, None, 1:]
    top = model.lm_head(hidden).log_softmax(-1).topk(4)
    start, pairs = drafter.score_lattice(
        candidate_token_ids=top.indices,
        candidate_log_probs=top.values,
        pass_hidden=hidden,
        embed_tokens=embedding,
        target_hidden=features,
        anchor_positions=torch.tensor([[9]]),
    )
    start, pairs = drafter.lilicorr.compose_log_factors(start_scores=start, pair_scores=pairs)
    results = {"features": features[0], "candidates": top.indices[0, 0], "start": start[0, 0], "pairs": pairs[0, 0]}
    save_file(results, Path(out, f"{name}.safetensors"))


source, out, *forms = sys.argv[1:]
export_lilicorr(source, out, "lilicorr-convolved", lilicorr_hidden_size=24, conv_kernel_size=2, conv_group_size=8)
export_lilicorr(source, out, "lilicorr-full-width")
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
