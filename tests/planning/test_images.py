"""What ``check``, ``plan``, ``prepare`` and ``init`` make of data with images."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode

import ds_dflash
from ds_dflash import cli, load_config
from ds_dflash.config.models import TargetConfig
from ds_dflash.images.urls import to_url
from ds_dflash.planning import timing
from ds_dflash.planning.encoder_cost import EncoderCost
from ds_dflash.planning.first_drafter import Share, first_training
from ds_dflash.planning.gpus import GPUS
from ds_dflash.planning.image_stats import ImageStats
from ds_dflash.planning.throughput import Costs
from ds_dflash.target.loading import load_tower
from ds_dflash.target.model import Target
from tests import tiny_vision
from tests.image_server import SMALL, write_prompts
from tests.tiny_vision import picture, png


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    return {name: tiny_vision.save_target(tmp_path_factory.mktemp(name), name) for name in ("qwen3_vl", "gemma3")}


@pytest.fixture
def command(targets, tmp_path, capsys, monkeypatch):
    """Runs a command on 30 records, of which 20 have an image. Returns its status and all that it printed."""
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.chdir(tmp_path)
    write_prompts(tmp_path / "prompts.jsonl", 30)
    write_prompts(tmp_path / "chats.jsonl", 30, answer="It is noise, no more.")

    def run(name, *words, family="qwen3_vl", **data):
        settings = {
            "target": {"model": str(targets.get(family, family))},
            "data": {"row_tokens": 128, "anchors_per_row": 8, "cache_dir": "cache", **data},
            "drafter": {"num_layers": 1, "block_size": 4, "target_layer_ids": [0, 2], "mask_token_id": 255},
            "generate": {"max_new_tokens": 8},
            "output_dir": "run",
        }
        (tmp_path / "run.yaml").write_text(json.dumps(settings))
        status = cli.main([name, "--config", "run.yaml", *words])
        out, err = capsys.readouterr()
        assert "base64" not in out + err
        return status, json.loads(out) if "--json" in words else " ".join((out + err).split())

    return run


def test_a_first_drafters_training_pays_for_the_encoder(targets, tmp_path):
    settings = {"target": {"model": str(targets["qwen3_vl"])}, "data": {"row_tokens": 128}, "output_dir": "run"}
    settings["drafter"] = {"num_layers": 1, "block_size": 4, "target_layer_ids": [0, 2], "mask_token_id": 255}
    (tmp_path / "run.yaml").write_text(json.dumps(settings))
    config = load_config(tmp_path / "run.yaml")
    target = Target(config.target)
    stats = ImageStats(3000, 16, 16, [picture(32, 32)])
    text = Share(1000, 60_000, 40_000)
    plain, with_images = (
        first_training(config, target, share, 9000, GPUS["h200"], 1)
        for share in (text, replace(text, images=3, image_stats=stats))
    )
    encoding = with_images.epochs * 3000 * EncoderCost.of(target, stats, "bf16").seconds(GPUS["h200"])
    assert with_images.epochs == plain.epochs
    assert with_images.seconds - plain.seconds == pytest.approx(encoding, rel=0.1)


def test_check_describes_the_images_and_the_engines(command):
    status, shown = command("check", f"target.image_args={json.dumps(SMALL)}", prompts="prompts.jsonl")
    assert status == 0 and "20, of about 4 tokens on average" in shown and '"longest_edge": 256' in shown
    assert "behind images, vLLM 0.36, with the positions of training" in shown and "V1 model runner" in shown
    _, shown = command("check", family="gemma3", train="chats.jsonl")
    assert "20 distinct, of 9 tokens" in shown and "behind images, neither" in shown and "V1" not in shown


def test_check_refuses_an_encoder_without_weights_only_if_there_are_images(command, targets, tmp_path):
    folder = shutil.copytree(targets["qwen3_vl"], tmp_path / "blind")
    weights = load_file(folder / "model.safetensors")
    save_file({name: each for name, each in weights.items() if "visual" not in name}, folder / "model.safetensors")
    status, shown = command("check", family=folder, prompts="prompts.jsonl")
    assert status and "the vision encoder would not load" in shown
    write_prompts(tmp_path / "text.jsonl", 1)
    assert command("check", family=folder, prompts="text.jsonl")[0] == 0
    (folder / "model.safetensors").unlink()
    assert command("check", family=folder, prompts="prompts.jsonl")[0] == 0


def test_prompts_whose_images_the_target_cannot_take_are_bad_records(command, tiny_target, tmp_path):
    status, shown = command("check", family=tiny_target(), prompts="prompts.jsonl")
    assert status and "20 of the 30 records of prompts.jsonl are bad" in shown
    assert "qwen3 models take only text" in shown and "context_tokens" not in shown

    text = (tmp_path / "prompts.jsonl").read_text()
    for number in range(18):
        text = text.replace(picture(32, 32, number), to_url(png(32, 32, number)[:200]))
    (tmp_path / "prompts.jsonl").write_text(text)
    status, shown = command("check", prompts="prompts.jsonl")
    assert status and "12 of the 30 records" in shown and "an image is broken" in shown
    assert command("check", prompts="prompts.jsonl", max_bad_share=0.45)[0] == 0


def test_check_locates_a_prompt_whose_image_file_is_truncated(command, tmp_path):
    (tmp_path / "cut.png").write_bytes(png(32, 32)[:200])
    records = [{"prompt": "Hi"}, {"prompt": "Look", "images": ["cut.png"]}, {"prompt": "Bye"}]
    (tmp_path / "cut.jsonl").write_text("\n".join(map(json.dumps, records)))
    status, shown = command("check", prompts="cut.jsonl")
    assert status == 0 and "cut.jsonl, line 2: an image is broken (image file is truncated" in shown


def test_a_cut_for_images_that_attend_both_ways_names_the_row(command):
    status, shown = command("prepare", family="gemma3", train="chats.jsonl", row_tokens=56, context_tokens=1024)
    assert status == 0 and "at 56 tokens (data.row_tokens; this target needs" in shown
    assert "Images 20 distinct; they take" in shown
    status, shown = command("check", family="gemma3", prompts="prompts.jsonl", row_tokens=32, context_tokens=1024)
    assert status and "no room for a response in 32 tokens (data.row_tokens" in shown


@pytest.mark.parametrize("data", [{"prompts": "prompts.jsonl"}, {"train": "chats.jsonl"}], ids=str)
def test_plan_bills_the_encoder_in_each_phase(command, monkeypatch, data):
    def plan(cost):
        monkeypatch.setattr(EncoderCost, "of", lambda *_: cost)
        _, found = command("plan", "--gpu", "h100", "--ranks", "1", "--json", **data)
        return found, {phase["name"]: phase for phase in found["phases"]}

    free, free_phases = plan(EncoderCost())
    costly, phases = plan(EncoderCost(size=2**30, weight_flops=1e15))
    seconds = costly["images"]["seconds"]
    assert costly["images"] == {"count": 20, "tokens": 16, "seconds": pytest.approx(1.5, rel=0.1)}
    images_in_row = (costly["seconds"]["target_row"] - free["seconds"]["target_row"]) / seconds
    assert images_in_row == pytest.approx(20 * 128 / costly["data"]["tokens"], rel=0.1)
    added = {name: 3600 * (phase["hours"] - free_phases[name]["hours"]) / seconds for name, phase in phases.items()}
    assert added["responses"] == pytest.approx(20 if "prompts" in data else 0) and added["proof"] > 1
    assert all(phases[name]["gib"] == pytest.approx(free_phases[name]["gib"] + 1) for name in ("training", "proof"))


def test_plan_times_the_encoder(command, monkeypatch):
    monkeypatch.setattr(timing, "measure_costs", lambda *_: Costs(0, 1))
    _, plan = command("plan", "--ranks", "1", "--json", "proof.max_prompts=0", train="chats.jsonl")
    assert plan["seconds"]["target_row"] > plan["images"]["seconds"] > 0


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_the_encoders_flops_bound_those_that_torch_counts(targets, family):
    target = Target(TargetConfig(model=str(targets[family])))
    url = picture(32, 32)
    cost = EncoderCost.of(target, ImageStats.sampled(1, [url], target.image_processor), "fp32")
    tower = load_tower(target._list_weights(), torch.float32, torch.device("cpu"))
    with FlopCounterMode(display=False) as counter:
        tower.encode([target.image_processor.inputs(url)])
    # In so small an encoder, most weights are in parts that see only merged patches.
    assert counter.get_total_flops() <= cost.weight_flops + cost.attention_flops <= 4 * counter.get_total_flops()


@pytest.mark.parametrize(("family", "variant"), [("gemma3", "dflash"), ("qwen3_vl", "dflash2")])
def test_init_says_if_no_server_takes_the_drafter_and_chooses_one_that_transformers_does(
    targets, tmp_path, monkeypatch, capsys, family, variant
):
    monkeypatch.chdir(tmp_path)
    write_prompts(tmp_path / "prompts.jsonl", 3)
    assert cli.main(["init", f"--model={targets[family]}", "--prompts=prompts.jsonl", "--for=gpu"]) == 0
    assert load_config("run.yaml").drafter.variant == variant
    assert ("warning: Neither vLLM" in "".join(capsys.readouterr())) == (variant == "dflash")


def test_init_gives_a_cpu_rows_that_hold_the_images_and_proposes_no_prompts(targets, tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.chdir(tmp_path)
    images = [{"type": "image_url", "image_url": {"url": picture(32, 32, number)}} for number in range(20)]
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": images}]}))
    for machine in ("cpu", "gpu"):
        words = [f"--model={targets['gemma3']}", "--prompts=prompts.jsonl", f"--out={machine}.yaml"]
        assert cli.main(["init", *words, "--for", machine]) == 0
        assert "synthetic_prompts" not in (tmp_path / f"{machine}.yaml").read_text()
    assert load_config("cpu.yaml").data.row_tokens == 512


def test_written_prompts_are_of_text_alone_and_need_an_example_without_images(targets, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.chdir(tmp_path)
    image = {"type": "image_url", "image_url": {"url": picture(32, 32, 0)}}
    records = [{"messages": [{"role": "user", "content": [image]}]}]
    command = ["init", f"--model={targets['gemma3']}", "--prompts=prompts.jsonl", "--synthetic-prompts=2"]
    (tmp_path / "prompts.jsonl").write_text(json.dumps(records[0]))
    assert cli.main(command) == 2
    assert "nor do chats with images" in capsys.readouterr().err
    assert not (tmp_path / "run.yaml").exists()
    records += [{"prompt": f"Question {number}?"} for number in range(3)]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert cli.main(command) == 0
    assert "like those of yours that have no image" in ds_dflash.check(load_config("run.yaml"))
