"""A stage's peak memory on a CPU, loading and one short row included, beside its share of the weights."""

import argparse
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.published_forms import save_compressed, save_lora
from benchmarks.side_by_side import processes_context
from ds_dflash.compiler import Compiler
from ds_dflash.config.models import TargetConfig
from ds_dflash.target.model import Target
from ds_dflash.target.stage import split_layers

_HIDDEN, _LAYERS, _TOKENS, _STAGES = 1024, 24, 16, 3
_FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3": {},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 8, "moe_intermediate_size": 1024},
    "qwen3_5_text": {"linear_num_key_heads": 8, "linear_num_value_heads": 8},
}
_FORMS: dict[str, Callable[[str, Path], Any]] = {
    "INT4": partial(save_compressed, presets={"Linear": "W4A16"}),
    "NVFP4": partial(save_compressed, presets={"Linear": "NVFP4A16"}),
    "LoRA": save_lora,
}


def save_random(folder: str, family: str, layers: int) -> None:
    """A sharded bf16 checkpoint."""
    sizes = {
        "hidden_size": _HIDDEN,
        "intermediate_size": 8192,
        "num_hidden_layers": layers,
        "vocab_size": 8192,
    }
    config = AutoConfig.for_model(
        family,
        **sizes,
        num_attention_heads=8,
        num_key_value_heads=8,
        head_dim=128,
        **_FAMILIES[family],
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.fill_(0.01)
    model.save_pretrained(folder, max_shard_size="300MB")


def _save(folder: Path, family: str, form: str, layers: int) -> TargetConfig:
    save_random(str(folder), family, layers)
    if form:
        _FORMS[form](str(folder), folder / form)
    return TargetConfig(model=str(folder / form))


def _run(target: TargetConfig, layers: range, head: bool) -> None:
    cpu = torch.device("cpu")
    stage = Target(target).load_stage(layers, (), head, "bf16", cpu, Compiler("none", cpu))
    incoming = torch.ones(_TOKENS, _HIDDEN, dtype=stage.dtype) if layers.start else None
    stream = stage.run(np.arange(_TOKENS), np.arange(_TOKENS), incoming, torch.empty(0))
    if head:
        stage.predict(stream, torch.empty(_TOKENS, 1, dtype=torch.int32), torch.empty(_TOKENS, 1))


def _status(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def peak(target: TargetConfig, layers: range, primer: TargetConfig) -> int:
    """Resident bytes over those at the start, mapped files included. ``primer`` first pages in the libraries' code."""
    _run(primer, range(4), True)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    _run(target, layers, layers.stop == _LAYERS)
    return _status("VmHWM") - before


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| Target | Layers | Share, MB | Peak, MB | Ratio |\n" + "|---" * 5 + "|")
    for family, form in [
        *((family, "") for family in _FAMILIES),
        *(("qwen3", form) for form in _FORMS),
    ]:
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as small:
            target, primer = (
                _save(Path(folder), family, form, _LAYERS),
                _save(Path(small), family, form, 4),
            )
            facts = Target(target).facts
            for layers in split_layers(facts.layer_active_parameters, _STAGES):
                tables = (layers.start == 0) + (layers.stop == _LAYERS)
                share = 2 * (
                    sum(facts.layer_parameters[i] for i in layers)
                    + tables * facts.vocab_size * _HIDDEN
                )
                with ProcessPoolExecutor(1, processes_context()) as process:
                    found = process.submit(peak, target, layers, primer).result()
                cells = f"{share / 1e6:.0f} | {found / 1e6:.0f} | {found / share:.2f}"
                print(
                    f"| {family} {form} | {layers[0]}-{layers[-1]} | {cells} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
