"""From prompts with images to a proof, with tiny vision-language targets."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

import ds_dflash
from ds_dflash.config.load import load_config
from ds_dflash.data.prepare import prepare
from ds_dflash.data.rows.window import WindowRule
from ds_dflash.errors import UserError
from ds_dflash.images.table import FIRST_IMAGE_ID, image_ids
from ds_dflash.target.model import Target
from tests import tiny_vision
from tests.tiny_vision import png

pytestmark = pytest.mark.slow


def write_prompts(folder, count=12, answered=False, turns=1):
    """Every third has no image. The others differ only in theirs."""
    folder.mkdir(exist_ok=True)
    records = []
    for number in range(count):
        messages, images = [], []
        for turn in range(turns):
            if number % 3:
                images.append(f"{number}-{turn}.png")
                (folder / images[-1]).write_bytes(png(16 + 8 * (number % 4), 24, 10 * number + turn))
            messages.append({"role": "user", "content": "<image>What is it?" if number % 3 else f"Say {number}."})
            if answered:
                messages.append({"role": "assistant", "content": "It is noise, no more."})
        records.append({"messages": messages, "images": images})
    (folder / "data.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return str(folder / "data.jsonl")


@pytest.fixture
def configure(run_config, tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")

    def make(family, *overrides, **data):
        model = tiny_vision.save_target(tmp_path / family, family)
        settings = yaml.safe_load(run_config.read_text())
        settings |= {"target": {"model": str(model)}, "output_dir": str(tmp_path / "run")}
        settings["data"] = {"row_tokens": 128, "anchors_per_row": 8, "eval_share": 0.4, **data}
        settings["drafter"] = {"num_layers": 1, "block_size": 4, "target_layer_ids": [0, 2], "mask_token_id": 319}
        (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings))
        return load_config(tmp_path / "run.yaml", ["train.max_steps=2", "generate.max_new_tokens=8", *overrides])

    return make


def rows_of(config):
    target = Target(config.target)
    data = config.data.model_copy(update={"context_tokens": 1024})
    rule = WindowRule(4, 16, "never", takes_chains=True)
    return prepare(data, target.tokenizer, tiny_vision.VOCAB, window_rule=rule, processor=target.image_processor)


def test_one_launch_answers_trains_and_proves_and_eval_tells_the_kinds_apart(configure, tmp_path):
    prompts = write_prompts(tmp_path / "data", turns=2)
    config = configure(
        "qwen3_vl", "proof.max_prompts=16", "data.row_tokens=64", "drafter.sliding_window=16", prompts=prompts
    )
    (tmp_path / "data/1-0.png").chmod(0o600)
    result = ds_dflash.fit(config)
    assert config.folder.responses.stat().st_mode & 0o077 == 0
    responses = [json.loads(line) for line in config.folder.responses.read_text().splitlines()]
    assert len(responses) == 12 and responses[1]["messages"][0]["content"][0]["type"] == "image_url"
    (proof,) = json.loads(config.folder.proof.read_text())["steps"].values()
    assert proof["lossless"] and proof["by_images"]["with images"]["prompts"] > 0

    options = {"max_new_tokens": 8, "draft_tokens": 3, "batch_size": 1}
    report = ds_dflash.evaluate(target=config.target.model, drafter=str(result.drafter), prompts=prompts, **options)
    counts = {name: figures["prompts"] for name, figures in report.by_images.items()}
    assert report.lossless and counts == {"with images": 16, "without images": 8}
    held_out = ds_dflash.evaluate(config=config.folder.config, **options)
    assert held_out.by_images["with images"]["prompts"] > 0


def test_a_stop_changes_no_weight_and_a_changed_image_is_noticed(configure, tmp_path):
    config = configure("gemma3", "proof.max_prompts=0", train=write_prompts(tmp_path / "data", answered=True))
    whole = ds_dflash.fit(config.model_copy(update={"output_dir": tmp_path / "whole"}))
    with ds_dflash.open_trainer(config) as trainer:
        trainer.step()
        trainer.save()

    image = tmp_path / "data/1-0.png"
    original = image.read_bytes()
    image.write_bytes(png(24, 24, seed=99))
    with pytest.raises(UserError, match="Cannot resume"):
        ds_dflash.fit(config)
    image.write_bytes(original)
    weights = [load_file(run.drafter / "model.safetensors") for run in (whole, ds_dflash.fit(config))]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_responses_are_not_taken_for_those_of_other_image_sizes(configure, tmp_path):
    config = configure("qwen3_vl", prompts=write_prompts(tmp_path / "data", 3))
    ds_dflash.generate(config)
    settings = Path(config.target.model) / "preprocessor_config.json"
    original = settings.read_text()
    settings.write_text(json.dumps(json.loads(original) | {"size": {"shortest_edge": 64, "longest_edge": 128}}))
    with pytest.raises(UserError, match="the settings of the target's image processor: was"):
        ds_dflash.generate(config)
    settings.write_text(original)
    image = (tmp_path / "data/1-0.png").rename(tmp_path / "moved.png")
    with pytest.raises(UserError, match="their images, of which one may have changed or gone"):
        ds_dflash.generate(config)
    image.rename(tmp_path / "data/1-0.png")
    written = config.folder.responses.stat().st_mtime_ns
    ds_dflash.generate(config)
    assert config.folder.responses.stat().st_mtime_ns == written


def test_rows_keep_each_image_once_and_follow_the_processor(configure, tmp_path):
    config = configure("qwen2_vl", train=write_prompts(tmp_path / "data", answered=True))
    (tmp_path / "data/2-0.png").write_bytes((tmp_path / "data/1-0.png").read_bytes())
    (tmp_path / "data/4-0.png").write_bytes(png(64, 64)[:200])
    prepared = rows_of(config)
    assert (prepared.stats.images, prepared.stats.duplicates, prepared.stats.conversations) == (6, 1, 10)
    assert any("an image is broken" in note for note in prepared.notes)
    ids = {key for rows in (prepared.train, prepared.eval) for row in rows for key in image_ids(row.tokens)}
    assert ids == set(range(FIRST_IMAGE_ID, FIRST_IMAGE_ID + 6))
    assert (prepared.folder / "images.bin").stat().st_mode & 0o077 == 0
    assert prepared.images.url(FIRST_IMAGE_ID) == tiny_vision.picture(24, 24, 10)

    smaller = config.target.model_copy(update={"image_args": {"size": {"shortest_edge": 64, "longest_edge": 128}}})
    other = rows_of(config.model_copy(update={"target": smaller}))
    assert other.stats.tokens < prepared.stats.tokens and rows_of(config).fingerprint == prepared.fingerprint
    misspelt = config.target.model_copy(update={"image_args": {"sise": 1}})
    with pytest.raises(UserError, match=r"target.image_args: .* has no 'sise'"):
        rows_of(config.model_copy(update={"target": misspelt}))


def test_a_target_for_text_refuses_images_by_name(run_config, tmp_path):
    config = load_config(run_config, [f"data.train={write_prompts(tmp_path / 'data', 30, answered=True)}"])
    with pytest.raises(UserError, match="cannot be shown to the target: qwen3 models take only text"):
        rows_of(config)


def test_images_that_attend_both_ways_stay_out_of_chains(configure, tmp_path):
    path = write_prompts(tmp_path / "data", 24, answered=True)
    with Path(path).open("a") as file:
        for number in range(6):
            print(json.dumps({"prompt": f"{number} " * (70 + 9 * number), "response": "That is long."}), file=file)
    rows = rows_of(configure("gemma3", train=path, eval_share=0)).train
    passes = [chain.stored_pass(number) for chain in rows.chains for number in range(chain.chain.passes)]
    assert passes and not any(image_ids(row.tokens) for row in passes)
    assert len({key for row in rows for key in image_ids(row.tokens)}) == 16


def test_a_chains_passes_know_the_images_before_them(configure, tmp_path):
    config = configure("qwen3_vl", train=write_prompts(tmp_path / "data", answered=True, turns=4), eval_share=0)
    chains = rows_of(config).train.chains
    assert chains
    for rows in chains:
        segments = [rows.whole_segment(branch).tokens for branch in range(len(rows.chain.branches))]
        for number, chunks in enumerate(rows.chain.chunks):
            for chunk, tokens in zip(chunks, rows.sequences(number), strict=True):
                assert len(tokens) == chunk.start + chunk.length
                assert not tokens.any() or any(np.array_equal(tokens, each[: len(tokens)]) for each in segments)
