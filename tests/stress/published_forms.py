"""A real target, quantised by compressed-tensors or adapted by peft, goes through generate, training and eval.

Its features are compared with those of the plain model that the form's own library gives. On a CPU, in fp32.
"""

import argparse
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import ds_dflash
from ds_dflash.compiler import Compiler
from ds_dflash.config.models import TargetConfig
from ds_dflash.target.model import Target

_PROMPTS = Path(__file__).parents[2] / "demo/prompts.jsonl"


def load_plain(source: Path | str) -> Any:
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, use_kernels=False)


def save_compressed(source: Path | str, folder: Path, presets: dict[str, str], **weights: Any) -> Any:
    """Round to nearest, with a preset for each of compressed-tensors' targets. Returns the dequantised model."""
    from compressed_tensors import quantization as library
    from compressed_tensors.compressors import ModelCompressor

    model = load_plain(source)
    plain = load_plain(source)
    groups = {name: library.preset_name_to_scheme(name, [target]) for target, name in presets.items()}
    for scheme in groups.values():
        scheme.weights = scheme.weights.model_copy(update=weights)
    library.apply_quantization_config(model, library.QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for name, module in model.named_modules():
        scheme = getattr(module, "quantization_scheme", None)
        if scheme:
            plain.get_submodule(name).weight.data = _calibrate(module, scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return plain


def _calibrate(module: Any, args: Any) -> torch.Tensor:
    """Gives the module its scales, and returns the weight that they round it to."""
    from compressed_tensors.quantization import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight = module.weight.data
    whole = weight.shape if args.strategy == "tensor" else (1, args.group_size or weight.shape[1])
    low, high = (
        sign * F.max_pool2d(sign * weight[None], args.block_structure or whole, ceil_mode=True)[0] for sign in (-1, 1)
    )
    overall = generate_gparam(weight.min(), weight.max()) if args.strategy == "tensor_group" else None
    scale, zero = calculate_qparams(low, high, args, overall)
    for name, value in {"weight_scale": scale, "weight_zero_point": zero, "weight_global_scale": overall}.items():
        if hasattr(module, name):
            getattr(module, name).data = value.view(getattr(module, name).shape)
    return fake_quantize(weight, module.weight_scale, zero.view(module.weight_scale.shape), args, global_scale=overall)


def save_lora(source: Path | str, folder: Path, added_tokens: int = 0, **settings: Any) -> Any:
    """An adapter whose weights have all moved from their start. Returns peft's model, with it unmerged."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    model = load_plain(source)
    if added_tokens:
        tokenizer = AutoTokenizer.from_pretrained(source)
        size = model.get_input_embeddings().num_embeddings
        tokenizer.add_tokens([f"<added{index}>" for index in range(size + added_tokens - len(tokenizer))])
        tokenizer.save_pretrained(folder)
        model.resize_token_embeddings(size + added_tokens, mean_resizing=False)
    adapted = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings))
    for parameter in filter(lambda parameter: parameter.requires_grad, adapted.parameters()):
        parameter.data.add_(torch.randn_like(parameter), alpha=0.02)
    adapted.save_pretrained(folder)
    return adapted.eval()


@torch.no_grad()
def feature_error(folder: Path, reference: Any) -> float:
    """The largest relative error of a token's state after any layer but the last, or of its logits' five largest."""
    text = reference.config.get_text_config()
    count = text.num_hidden_layers
    tokens = np.linspace(0, text.vocab_size - 1, 40).astype(np.int64)
    target = Target(TargetConfig(model=str(folder)))
    cpu = torch.device("cpu")
    compiler = Compiler("none", cpu)
    stage = target.load_stage(range(count), range(count - 1), True, "fp32", cpu, compiler)
    features = torch.empty(count - 1, 40, text.hidden_size)
    probs = torch.empty(40, 5)
    stage.predict(stage.run(tokens, np.arange(40), None, features), torch.empty(40, 5, dtype=torch.long), probs)
    output = reference(torch.from_numpy(tokens)[None], output_hidden_states=True)
    pairs = ((features, torch.cat(output.hidden_states[1:count])), (probs, output.logits[0].softmax(-1).topk(5).values))
    errors = [(ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp_min(1e-20) for ours, theirs in pairs]
    return float(torch.cat([error.flatten() for error in errors]).max())


def go_through(target: Path, prompts: Path, work: Path, tokens: int, steps: int, drafter: Any = ()) -> tuple[Any, Any]:
    """Generate, train and evaluate. Returns the last two's results."""
    config = {
        "recipe": "paper",
        "proof": {"max_prompts": 0},
        "target": {"model": str(target)},
        "data": {"train": str(work / "responses.jsonl"), "row_tokens": 256, "anchors_per_row": 32},
        "generate": {"max_new_tokens": tokens},
        "drafter": {"num_layers": 1, "block_size": 4, **dict(drafter)},
        "train": {"max_steps": steps, "rows_per_step": 1, "precision": "fp32"},
        "compile": {"backend": "none"},
        "mlflow": {"tracking_uri": f"sqlite:///{work}/mlflow.db"},
        "output_dir": str(work / "run"),
    }
    ds_dflash.generate(config, prompts, work / "responses.jsonl")
    result = ds_dflash.fit(config)
    return result, ds_dflash.evaluate(str(target), str(result.drafter), str(prompts), limit=2, max_new_tokens=tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    source = parser.parse_args().target
    rows = []
    forms: dict[str, Callable[..., Any]] = {
        "FP8, by channel": partial(save_compressed, presets={"Linear": "FP8_DYNAMIC"}),
        "INT4, groups of 64": partial(save_compressed, presets={"Linear": "W4A16"}, group_size=64),
        "LoRA, two added tokens": partial(save_lora, added_tokens=2),
    }
    for name, save in forms.items():
        work = Path(tempfile.mkdtemp())
        (work / "prompts.jsonl").write_text("".join(_PROMPTS.read_text().splitlines(keepends=True)[:32]))
        error = feature_error(work / "target", save(source, work / "target"))
        result, report = go_through(work / "target", work / "prompts.jsonl", work, tokens=32, steps=8)
        rows.append(f"| {name} | {error:.0e} | {result.steps} | {report.accepted_length:.2f} |")
        shutil.rmtree(work)
    print("| Form | Largest error | Steps | Accepted length |\n|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
