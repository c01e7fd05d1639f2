"""Measure a stage's peak memory on a CPU, through loading and one short row, beside its share of the weights."""

import argparse
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ds_dflash.compiler import Compiler
from ds_dflash.config.models import TargetConfig
from ds_dflash.target.facts import TargetFacts
from ds_dflash.target.model import Target
from ds_dflash.target.stage import split_layers
from tests.stress.published_forms import save_compressed, save_lora

_HIDDEN = 1024
_LAYERS = 24
_SMALL_LAYERS = 4
_TOKENS = 16
_STAGES = 3
_SIZES = {
    "hidden_size": _HIDDEN,
    "intermediate_size": 8192,
    "vocab_size": 8192,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
_FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3": {},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 8, "moe_intermediate_size": 1024},
    "qwen3_5_text": {"linear_num_key_heads": 8, "linear_num_value_heads": 8},
}
_FORMS: dict[str, Callable[[Path, Path], Any]] = {
    "INT4": partial(save_compressed, presets={"Linear": "W4A16"}),
    "NVFP4": partial(save_compressed, presets={"Linear": "NVFP4A16"}),
    "LoRA": save_lora,
}


def _save(folder: Path, family: str, form: str, layers: int) -> TargetConfig:
    """Write a sharded bf16 checkpoint, and if a ``form`` is named, that form of it too."""
    config = AutoConfig.for_model(family, num_hidden_layers=layers, **_SIZES, **_FAMILIES[family])
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.fill_(0.01)
    model.save_pretrained(folder, max_shard_size="300MB")
    if form:
        _FORMS[form](folder, folder / form)
    return TargetConfig(model=str(folder / form))


def _run(target: TargetConfig, layers: range, head: bool) -> None:
    cpu = torch.device("cpu")
    stage = Target(target).load_stage(layers, (), head, "bf16", cpu, Compiler("none", cpu))
    incoming = torch.ones(_TOKENS, _HIDDEN, dtype=stage.dtype) if layers.start else None
    stream = stage.run(np.arange(_TOKENS), np.arange(_TOKENS), incoming, torch.empty(0))
    if head:
        stage.predict(stream, torch.empty(_TOKENS, 1, dtype=torch.int32), torch.empty(_TOKENS, 1))


def _status_bytes(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def peak_bytes(target: TargetConfig, layers: range, small: TargetConfig) -> int:
    """Resident bytes over those at the start, mapped files included. ``small`` first pages in the libraries' code."""
    _run(small, range(_SMALL_LAYERS), True)
    # This resets the peak.
    Path("/proc/self/clear_refs").write_text("5")
    before = _status_bytes("VmRSS")
    _run(target, layers, layers.stop == _LAYERS)
    return _status_bytes("VmHWM") - before


def weight_bytes(facts: TargetFacts, layers: range) -> int:
    """The stage's weights in bf16, with the embedding or the head if it has them."""
    parameters = sum(facts.layer_parameters[layer] for layer in layers)
    if layers.start == 0:
        parameters += facts.vocab_size * _HIDDEN
    if layers.stop == _LAYERS:
        parameters += facts.vocab_size * _HIDDEN
    return 2 * parameters


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    context = get_context("forkserver")
    context.set_forkserver_preload(["tests.stress.published_forms"])
    cases = [(family, "") for family in _FAMILIES] + [("qwen3", form) for form in _FORMS]
    print("| Target | Layers | Share, MB | Peak, MB | Ratio |\n|---|---|---|---|---|")
    for family, form in cases:
        with tempfile.TemporaryDirectory() as folder:
            target = _save(Path(folder, "whole"), family, form, _LAYERS)
            small = _save(Path(folder, "small"), family, form, _SMALL_LAYERS)
            facts = Target(target).facts
            for layers in split_layers(facts.layer_active_parameters, _STAGES):
                share = weight_bytes(facts, layers)
                with ProcessPoolExecutor(1, context) as process:
                    peak = process.submit(peak_bytes, target, layers, small).result()
                cells = f"{share / 1e6:.0f} | {peak / 1e6:.0f} | {peak / share:.2f}"
                print(f"| {family} {form} | {layers[0]}-{layers[-1]} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
