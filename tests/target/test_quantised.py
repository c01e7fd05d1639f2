"""Each quantised form gives the weights that its own tools, or plain arithmetic, say it stands for."""

import random
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from ds_dflash.errors import UserError
from ds_dflash.exports.files import load_drafter
from ds_dflash.target import shards
from tests import tiny
from tests.jobs import REPOSITORY
from tests.saved_drafters import export, propose
from tests.stress.published_forms import feature_error, load_plain, save_compressed
from tests.target.checkpoints import edit_json, load, rewrite, target_at

pytestmark = pytest.mark.slow
DOWN = "model.layers.0.mlp.down_proj"
MODELOPT = [
    "FP8_DEFAULT",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_2D_BLOCKWISE_WEIGHT_ONLY",
    "INT8_SMOOTHQUANT",
    "INT8_WEIGHT_ONLY",
    "INT4_AWQ",
    "NVFP4_DEFAULT",
]


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(shards, "_CHUNK_VALUES", 1500)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "num_hidden_layers": 2}
    return tiny.save_target(tmp_path_factory.mktemp("wide"), "llama", **sizes)


def check(folder):
    return target_at(folder).check_weights()


def to_fp8(weight, rows, columns):
    """The values, a scale for each block, and what they stand for."""
    values, exact = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight)
    scales = torch.empty(*weight.shape[:-2], -(-weight.shape[-2] // rows), -(-weight.shape[-1] // columns))
    for down in range(scales.shape[-2]):
        for across in range(scales.shape[-1]):
            block = ..., slice(down * rows, (down + 1) * rows), slice(across * columns, (across + 1) * columns)
            scale = weight[block].abs().amax((-2, -1), keepdim=True) / 448
            values[block] = (weight[block] / scale).to(torch.float8_e4m3fn)
            exact[block], scales[..., down, across] = values[block].float() * scale, scale[..., 0, 0]
    return values, scales, exact


def fp8_pair(source, tmp_path, block, suffix, declare, reshape=lambda scales: scales):
    """The FP8 checkpoint, and its dequantised twin."""

    def change(weights, config, store):
        for name in [name for name in weights if name.endswith(("_proj.weight", "_proj"))]:
            values, scales, weights[name] = to_fp8(weights[name], *block)
            if store:
                weights[name], weights[name + suffix] = values, reshape(scales)
                weights[f"{name.rpartition('.')[0]}.input_scale"] = torch.tensor(0.5)
        config.update(declare if store else {})

    return [
        rewrite(source, tmp_path / str(store), lambda *parts, store=store: change(*parts, store)) for store in (1, 0)
    ]


def same_weights(folder, plain, tolerance=0):
    torch.testing.assert_close(load(folder).state_dict(), plain.state_dict(), rtol=tolerance, atol=0)


@pytest.mark.parametrize("suffix", ["_scale", "_scale_inv"])
@pytest.mark.parametrize(
    ("block", "reshape"),
    [((999, 999), torch.squeeze), ((999, 999), torch.flatten), ((1, 999), torch.flatten), ((1, 999), torch.clone)],
    ids=["scalar", "one", "rows", "column"],
)
def test_fp8_by_tensor_or_channel_is_scaled_under_either_name(tiny_target, tmp_path, block, reshape, suffix):
    declare = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}
    stored, plain = fp8_pair(tiny_target(), tmp_path, block, suffix, declare, reshape)
    same_weights(stored, load_plain(plain))


@pytest.mark.parametrize("seed", range(6))
def test_fp8_blocks_have_the_declared_size_whether_or_not_it_divides(tiny_target, tmp_path, seed):
    rng = random.Random(seed)
    block, family = (rng.randrange(5, 40), rng.randrange(5, 40)), ("qwen3", "qwen3_moe", "gpt_oss")[seed % 3]
    declare = {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}}
    stored, plain = fp8_pair(tiny_target(family), tmp_path, block, "_scale_inv", declare)
    same_weights(stored, load_plain(plain))
    assert "quantised weights (fp8) are expanded" in check(stored)[0]


def test_blocks_of_no_declared_size_are_not_guessed(tiny_target, tmp_path):
    stored, _ = fp8_pair(tiny_target(), tmp_path, (24, 24), "_scale_inv", {})
    with pytest.raises(UserError, match=r"weight_scale_inv has the shape \[2, 3\].*weight of \[32, 64\]"):
        check(stored)


@pytest.mark.parametrize(
    ("presets", "weights"),
    [
        *(({"Linear": name}, {}) for name in ("FP8", "FP8_DYNAMIC", "W8A8", "W8A16", "W4A16", "W4A16_ASYM", "W3A16")),
        *(({"Linear": name}, {}) for name in ("NVFP4", "MXFP4A16", "MXFP8A16")),
        ({"Linear": "FP8_BLOCK"}, {"block_structure": [48, 48]}),
        ({"Linear": "W4A16", "re:.*down_proj": "W8A16", "model.layers.1.self_attn.q_proj": "FP8"}, {}),
    ],
    ids=lambda given: "+".join(map(str, given.values())),
)
def test_compressed_tensors_forms(wide, tmp_path, presets, weights):
    plain = save_compressed(wide, tmp_path, presets, **weights)
    assert not torch.equal(plain.get_submodule(DOWN).weight, load_plain(wide).get_submodule(DOWN).weight)
    same_weights(tmp_path, plain, 1e-6)


def test_groups_that_follow_the_activations_order(wide, tmp_path):
    """Older releases of compressed-tensors store, for each column, its group."""
    plain, order = save_compressed(wide, tmp_path / "int4", {"Linear": "W4A16"}), torch.randperm(256)

    def reorder(weights, _):
        weights[f"{DOWN}.weight_g_idx"] = (order // 128).int()
        scale = weights[f"{DOWN}.weight_scale"]
        plain.get_submodule(DOWN).weight.data *= scale[:, order // 128] / scale.repeat_interleave(128, 1)

    same_weights(rewrite(tmp_path / "int4", tmp_path / "ordered", reorder), plain, 1e-6)


def test_a_stage_has_the_dequantised_models_features(wide, tmp_path):
    assert feature_error(tmp_path, save_compressed(wide, tmp_path, {"Linear": "W4A16"})) < 1e-4
    assert feature_error(tmp_path, load_plain(wide)) > 0.05


@pytest.fixture(scope="module")
def modelopt(wide, tmp_path_factory):
    folder = tmp_path_factory.mktemp("modelopt")
    subprocess.run(
        [sys.executable, REPOSITORY / "tests/target/modelopt_export.py", wide, folder, *MODELOPT], check=True
    )
    return folder


@pytest.mark.parametrize("form", MODELOPT)
def test_modelopt_forms_whichever_file_declares_them(modelopt, form):
    expected = load_file(modelopt / f"{form}.safetensors")["weight"]
    for _ in ("both files", "only hf_quant_config.json, as in older releases"):
        found = load(modelopt / form).get_submodule(DOWN).weight
        assert (found - expected).norm() / expected.norm() < 1e-4
        assert "(modelopt)" in check(modelopt / form)[0]
        edit_json(modelopt / form / "config.json", quantization_config=None)


@pytest.mark.parametrize("name", ["lilicorr-convolved", "lilicorr-full-width"])
def test_a_lilicorr_drafter_from_modelopt_has_its_scores(modelopt, wide, tmp_path, name):
    """It is here because ModelOpt takes seconds to import."""
    peer = load_file(modelopt / f"{name}.safetensors")
    drafter = load_drafter(export(load_drafter(modelopt / name), tmp_path))
    features = torch.stack(peer["features"].chunk(2, 1))
    draft, scores = propose(drafter, load_plain(wide).float(), features, 7)

    expected = [peer["start"]]
    for steps in peer["pairs"]:
        expected.append(steps[expected[-1].argmax()])
    expected = torch.stack(expected)
    assert expected.argmax(1).any(), "the path must leave the first candidates"
    assert draft.tolist() == peer["candidates"].gather(1, expected.argmax(1, keepdim=True))[:, 0].tolist()
    torch.testing.assert_close(scores.gather(1, peer["candidates"]), expected, atol=1e-4, rtol=0)
    assert scores.isfinite().sum() == expected.numel()


def test_gpt_oss_in_mxfp4_is_what_transformers_expands(tiny_target, tmp_path):
    def pack(weights, config):
        torch.manual_seed(0)
        for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = weights.pop(name).shape
            weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            weights[f"{name}_scales"] = torch.randint(119, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
        config["quantization_config"] = {"quant_method": "mxfp4", "dequantize": True}

    folder = rewrite(tiny_target("gpt_oss"), tmp_path / "m", pack)
    same_weights(folder, load_plain(folder).float())


HADAMARD = {"config_groups": {"u": {"apply": [{"location": "weight_output"}, {"location": "output"}]}}}


@pytest.mark.parametrize(
    ("tensors", "declared", "message"),
    [
        ({}, {"quant_method": "awq"}, "quantised with awq"),
        ({}, {"load_in_4bit": True}, "a method that it does not name"),
        ({}, {"quant_method": "compressed-tensors", "transform_config": HADAMARD}, "transform_config"),
        ({"weight": torch.float8_e4m3fn}, {"quant_method": "fp8"}, "stored as F8_E4M3, but has no scale"),
        ({"weight": torch.int8}, None, "stored as I8, but has no scale"),
        ({"weight": torch.int32, "weight_scale": torch.float32}, None, "packed as I32 in a way that is not known"),
        ({"weight": torch.float8_e4m3fn, "scale": torch.float32}, None, r"unread, such as .*down_proj\.scale"),
        ({"weight_scale": torch.float32}, {"quant_method": "fp8"}, r"unread, such as .*down_proj\.weight_scale"),
    ],
)
def test_what_cannot_be_expanded_is_refused_before_loading_and_in_it(tiny_target, tmp_path, tensors, declared, message):
    def change(weights, config):
        for name, dtype in tensors.items():
            weights[f"{DOWN}.{name}"] = weights.get(f"{DOWN}.{name}", torch.ones(1)).to(dtype)
        config["quantization_config"] = declared

    folder = rewrite(tiny_target(), tmp_path / "m", change)
    for attempt in (check, load):
        with pytest.raises(UserError, match=message):
            attempt(folder)
