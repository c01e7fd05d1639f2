"""Finding a target's files, and accounting for every tensor in them."""

import json
import shutil

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import save_file

import ds_dflash
from ds_dflash.errors import UserError
from ds_dflash.target import location
from tests import tiny
from tests.stress.published_forms import feature_error, load_plain
from tests.target.checkpoints import edit_json, load, rewrite, target_at
from tests.target.miniatures import save_tiny

INDEX = "model.safetensors.index.json"


def check(folder):
    return target_at(folder).check_weights()


def with_other_shard_names(source, folder):
    """As Qwen's FP8 releases name them, and with a file for multi-token prediction, as GLM's have."""
    shutil.copytree(source, folder)
    files = json.loads((folder / INDEX).read_text())["weight_map"]
    new = {old: f"layers-{number}.safetensors" for number, old in enumerate(sorted(set(files.values())))}
    for old in new:
        (folder / old).rename(folder / new[old])
    extra = {"model.layers.6.eh_proj.weight": torch.ones(2, 2), "mtp.fc.weight": torch.ones(2, 2).to(torch.int8)}
    save_file(extra, folder / "mtp.safetensors")
    edit_json(
        folder / INDEX,
        weight_map={name: new[old] for name, old in files.items()} | dict.fromkeys(extra, "mtp.safetensors"),
    )
    return folder


def test_shards_are_those_that_the_index_names(tiny_target, target_model, tmp_path):
    folder = with_other_shard_names(tiny_target(), tmp_path / "m")
    assert "more layers than the 6 of its config" in check(folder)[0]
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    before = target_at(folder).fingerprint(None)
    for _ in ("with the unused file", "without"):
        assert check(folder) == ()
        torch.testing.assert_close(load(folder).state_dict(), target_model().state_dict(), rtol=0, atol=0)
        (folder / "mtp.safetensors").unlink(missing_ok=True)
    assert target_at(folder).fingerprint(None) != before
    (folder / "layers-1.safetensors").unlink()
    with pytest.raises(UserError, match=r"lacks \d+ .*lists layers-1\.safetensors, which is not there"):
        check(folder)
    (folder / INDEX).unlink()
    with pytest.raises(UserError, match=f"has shards such as .*, but no {INDEX}"):
        check(folder)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        (INDEX, "{", f"{INDEX} of .* cannot be read"),
        (INDEX, "[]", "must hold a JSON object"),
        (INDEX, "{}", "has no weight_map"),
        (INDEX, '{"weight_map": {"a": "../other.safetensors"}}', "outside its folder"),
        (INDEX, '{"weight_map": {"a": "x.safetensors", "b": "y.safetensors"}}', "none of the files"),
        ("layers-0.safetensors", "cut short", "layers-0.safetensors.*must be a whole safetensors file"),
        ("layers-0.safetensors", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("config.json", '{"model_type": "qwen3", "architectures": ["AForSequenceClassification"]}', "not a causal"),
        ("config.json", '{"model_type": "qwen3", "hidden_size": "wide"}', "no model config loads.*hidden_size"),
    ],
)
def test_a_damaged_file_is_named(tiny_target, tmp_path, file, content, message):
    (with_other_shard_names(tiny_target(), tmp_path / "m") / file).write_text(content)
    with pytest.raises(UserError, match=message):
        check(tmp_path / "m")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (
            "vocab_size",
            300,
            r"\[288, 32\], but its config gives \[300, 32\]\. Its vocab_size is 300, and the weights have 288",
        ),
        ("intermediate_size", 48, r"down_proj\.weight as \[32, 64\], but its config gives \[32, 48\]"),
    ],
)
def test_a_size_that_disagrees_with_the_weights_is_named_by_check(
    run_config, tiny_target, tmp_path, key, value, message
):
    folder = rewrite(tiny_target(), tmp_path / "m", lambda _, config: config.update({key: value}))
    with pytest.raises(UserError, match=message):
        ds_dflash.check(ds_dflash.load_config(run_config, [f"target.model={folder}"]), ranks=2)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3", "model.layers.2.self_attn.q_proj.bias"),
        ("qwen3", "layers.2.self_attn.sinks"),
        ("qwen3", "lm_head.bias"),
        ("qwen3", "model.embed_tokens.weight_scale"),
        ("qwen3_moe", "model.layers.2.mlp.experts.1.up_proj.bias"),
        ("qwen3_5", "model.language_model.layers.2.mlp.shared.weight"),
    ],
)
def test_a_tensor_of_a_part_that_runs_may_not_go_unread(tiny_target, tmp_path, family, name):
    folder = rewrite(tiny_target(family), tmp_path / "m", lambda weights, _: weights.update({name: torch.ones(4)}))
    parts = target_at(folder).part_loader(torch.float32, torch.device("cpu"))
    text_config = target_at(folder).hf_config.get_text_config()
    assert parts.load_layer(1, text_config) is not None

    def load_part():
        return parts.load_layer(2, text_config) if "layers" in name else parts.load_without_layers(True, True)

    for attempt in (lambda: check(folder), load_part):
        with pytest.raises(UserError, match=f"1 tensors .* unread, such as .*{name[-16:]}"):
            attempt()


@pytest.mark.parametrize("factor", [1, 2], ids=["equal", "different"])
def test_a_tied_head_that_is_stored_too_is_treated_as_transformers_does(tiny_target, tmp_path, factor):
    def store_head(weights, _):
        weights["lm_head.weight"] = factor * weights["model.embed_tokens.weight"]

    folder = rewrite(tiny_target("llama"), tmp_path / "m", store_head)
    assert check(folder) == () and feature_error(folder, load_plain(folder)) < 1e-4
    torch.testing.assert_close(load(folder).state_dict(), load_plain(folder).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("lost", ["experts.1.", "experts.1.up_proj"])
def test_a_lost_shard_of_experts_is_named(tiny_target, tmp_path, lost):
    def lose(weights, _):
        files = {name: "lost.safetensors" if lost in name else "kept.safetensors" for name in weights}
        (tmp_path / "m" / INDEX).write_text(json.dumps({"weight_map": files}))
        for name in [name for name in weights if lost in name]:
            del weights[name]

    folder = rewrite(tiny_target("qwen3_moe"), tmp_path / "m", lose)
    (folder / "model.safetensors").rename(folder / "kept.safetensors")
    with pytest.raises(UserError, match=r"lists lost\.safetensors, which is not there"):
        check(folder)


def test_towers_are_neither_held_nor_accounted_for(tmp_path):
    def spoil_the_tower(weights, _):
        for name in [name for name in weights if "vision" in name]:
            weights[name] = torch.ones(3, 3, dtype=torch.int8)

    save_tiny(tmp_path / "whole", "mistral3")
    model = load(rewrite(tmp_path / "whole", tmp_path / "m", spoil_the_tower))
    assert not [name for name in model.state_dict() if "vision" in name or "projector" in name]


def test_a_folder_with_only_a_config_passes_with_a_note(tiny_target, tmp_path):
    shutil.copytree(tiny_target(), tmp_path / "m", ignore=shutil.ignore_patterns("model*"))
    assert "has no weights here" in check(tmp_path / "m")[0]
    (tmp_path / "m/pytorch_model.bin").write_bytes(b"never opened")
    with pytest.raises(UserError, match="no safetensors weights"):
        check(tmp_path / "m")


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    location._download_configs.cache_clear()
    yield tmp_path
    location._download_configs.cache_clear()


def test_a_hub_models_weights_are_checked_without_a_download(hub_cache):
    assert target_at(tiny.SMOLLM).check_weights() == ()
    assert list(hub_cache.glob("**/config.json")) and not list(hub_cache.glob("**/*.safetensors"))


def test_every_file_comes_from_the_revision(hub_cache, tiny_target, monkeypatch):
    """Two commits in the Hub's cache, read offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = hub_cache / "models--someone--model"
    (repository / "refs").mkdir(parents=True)
    for branch, commit, family in (("main", "a" * 40, "qwen3"), ("v2", "b" * 40, "llama")):
        (repository / "refs" / branch).write_text(commit)
        with_other_shard_names(tiny_target(family), repository / "snapshots" / commit)
    second = repository / "snapshots" / ("b" * 40)
    edit_json(second / "generation_config.json", eos_token_id=[7])
    (second / "chat_template.jinja").write_text("second")
    main, v2 = (target_at("someone/model", revision=revision) for revision in (None, "v2"))
    assert [target.facts.model_type for target in (main, v2)] == ["qwen3", "llama"]
    assert v2.tokenizer.chat_template == "second" != main.tokenizer.chat_template
    assert v2.eos_token_ids == {7, 257}
    assert v2.fingerprint(None) == target_at(second).fingerprint(None) != main.fingerprint(None)
    torch.testing.assert_close(load("someone/model", revision="v2").state_dict(), load(second).state_dict())
    with pytest.raises(UserError, match=r"at target\.revision 'v3'"):
        target_at("someone/model", revision="v3").require_decodable()
    with pytest.raises(UserError, match="is a folder"):
        target_at(second, revision="v2").require_decodable()
