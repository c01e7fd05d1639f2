"""What a GPU cannot run is refused before any prompt or response is written."""

from contextlib import nullcontext

import pytest
import torch
from transformers import AutoConfig

import ds_dflash
from ds_dflash import UserError, cli, load_config
from ds_dflash.config.models import TargetConfig
from ds_dflash.device import pick_device
from ds_dflash.run import preflight, startup
from ds_dflash.target.facts import TargetFacts
from ds_dflash.target.model import Target
from tests import tiny

GPU = torch.device("cuda", 0)
L40S = 99 * 1024
A100 = 163 * 1024


@pytest.fixture
def configured(run_config, tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    return lambda *overrides: load_config(run_config, [f"output_dir={tmp_path}/out", *overrides])


@pytest.fixture
def with_capability(monkeypatch):
    monkeypatch.setattr("torch.cuda.get_device_name", lambda _: "NVIDIA GPU")
    return lambda *capability: monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: capability)


def test_rocm_is_refused_though_its_capability_is_hoppers(configured, with_capability, monkeypatch):
    config = configured()
    with_capability(9, 0)
    monkeypatch.setattr("torch.version.hip", "7.0")
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    assert pick_device().type == pick_device("cpu").type == "cpu"
    monkeypatch.delenv("DS_ACCELERATOR")
    for start in (lambda: ds_dflash.fit(config, ranks=1), lambda: ds_dflash.check(config), lambda: pick_device("cuda")):
        with pytest.raises(UserError, match=r"AMD's GPUs \(ROCm 7.0\).*DS_ACCELERATOR=cpu"):
            start()


@pytest.mark.parametrize(
    ("parameters", "chooses_cpu", "is_refused"), [(2e9, False, True), (2e9, True, False), (0.9e9, False, False)]
)
def test_a_large_target_runs_on_a_cpu_only_by_choice(
    configured, run_config, tmp_path, monkeypatch, capsys, parameters, chooses_cpu, is_refused
):
    config = configured("train.max_steps=1", "proof.max_prompts=0")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(TargetFacts, "parameters", parameters)
    if not chooses_cpu:
        monkeypatch.delenv("DS_ACCELERATOR")
    told = "sees no GPU, and on a CPU a target of 2.0 billion"

    assert cli.main(["check", "--config", str(run_config), f"output_dir={tmp_path}/out"]) == 0
    assert (told in " ".join(capsys.readouterr().out.split())) == is_refused

    prompts, responses = tmp_path / "prompts.jsonl", tmp_path / "responses.jsonl"
    prompts.write_text('{"prompt": "Hello"}\n')
    words = ["--config", str(run_config), "--prompts", str(prompts), "--out", str(responses)]
    assert cli.main(["generate", *words, "generate.max_new_tokens=4"]) == (2 if is_refused else 0)
    assert (told in capsys.readouterr().err, responses.exists()) == (is_refused, not is_refused)

    with pytest.raises(UserError, match=told) if is_refused else nullcontext():
        ds_dflash.fit(config, ranks=1)
    assert (tmp_path / "out" / "drafter").exists() != is_refused


@pytest.mark.parametrize(
    ("capability", "setting", "told"),
    [
        ((8, 0), "train.precision=fp8", "FP8 units"),
        ((8, 6), "target.precision=fp8", "FP8 units"),
        ((7, 5), "train.precision=bf16", "an Ampere or later GPU"),
    ],
)
def test_a_precision_that_the_gpu_lacks_is_refused(configured, with_capability, capability, setting, told):
    with_capability(*capability)
    with pytest.raises(UserError, match=f"{setting} needs .*{told}"):
        preflight.check_machine(configured(setting), GPU)


def test_the_memory_check_counts_an_fp8_cache_only_on_a_gpu_that_has_one(
    configured, chats, with_capability, monkeypatch
):
    settings = ("data.train=null", f"data.prompts={chats}")
    plain, asking = (
        preflight.preflight(configured(*settings, f"generate.fp8_cache={cache}"), [0], None).run
        for cache in ("false", "always")
    )
    monkeypatch.setattr(preflight, "pick_device", lambda: GPU)
    with_capability(9, 0)
    assert preflight.decoding_memory(asking).minimum < preflight.decoding_memory(plain).minimum
    with_capability(8, 0)
    assert preflight.decoding_memory(asking) == preflight.decoding_memory(plain)


def test_a_gpu_on_which_no_kernel_runs_is_refused_with_the_cause(configured, with_capability):
    with_capability(12, 0)
    absent = torch.device("cuda", torch.cuda.device_count())
    with pytest.raises(UserError, match=r"Kernels do not run on the NVIDIA GPU: .*(CUDA|NVIDIA).* Triton"):
        preflight.check_machine(configured(), absent)


@pytest.mark.parametrize(
    ("settings", "shared_bytes", "told"),
    [
        (["drafter.head_dim=256"], L40S, None),
        (
            ["drafter.head_dim=512"],
            L40S,
            "of 512 are too wide .* 99 KB .* 256 in fp32. They fit in bf16",
        ),
        (["drafter.head_dim=512"], A100, None),
        (["drafter.head_dim=512", "train.precision=bf16"], L40S, None),
        (["drafter.head_dim=514", "train.precision=bf16"], L40S, "Set a smaller drafter.head_dim"),
        (["drafter.head_dim=8", "compile.backend=inductor"], A100, "Set drafter.head_dim to 16 or more"),
        (["drafter.head_dim=8", "compile.backend=none"], A100, None),
    ],
)
def test_the_drafters_heads_must_suit_the_gpu(configured, settings, shared_bytes, told):
    run = preflight.preflight(configured(*settings), [0], None).run
    if told:
        with pytest.raises(UserError, match=told):
            preflight.check_heads(run, shared_bytes)
    else:
        preflight.check_heads(run, shared_bytes)


@pytest.mark.parametrize("source", ["data.prompts={chats}", "data.synthetic_prompts=40"])
def test_a_launch_refuses_the_targets_heads_before_it_writes_anything(configured, chats, tmp_path, monkeypatch, source):
    target = tiny.save_target(tmp_path / "target", head_dim=512)
    monkeypatch.setattr(startup, "gpu_capacity", lambda: 44 * 2**30)
    monkeypatch.setattr(startup, "shared_memory_bytes", lambda: L40S)
    config = configured(f"target.model={target}", "drafter.head_dim=16", "data.train=null", source.format(chats=chats))
    with pytest.raises(UserError, match="The target's heads of 512 are too wide"):
        ds_dflash.fit(config, ranks=1)
    assert not list((tmp_path / "out").glob("*.jsonl"))


@pytest.mark.parametrize(
    ("family", "sizes", "widest"),
    [
        ("gemma4_text", {"head_dim": 256, "global_head_dim": 512}, 512),
        ("deepseek_v3", {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}, 192),
    ],
)
def test_the_widest_head_need_not_be_the_configs_head_dim(tmp_path, family, sizes, widest):
    AutoConfig.for_model(family, num_hidden_layers=6, **sizes).save_pretrained(tmp_path)
    assert Target(TargetConfig(model=str(tmp_path))).widest_head_dim == widest
