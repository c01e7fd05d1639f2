"""``Target``: loading the whole model, and what it reads once."""

import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from ds_dflash.compiler import Compiler
from ds_dflash.errors import UserError
from ds_dflash.target.loading import require_gpu_memory
from tests import tiny
from tests.target.checkpoints import load, rewrite, target_at


def take_weights(source, folder):
    """Copy a target without its weights, and return those."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    return {name: weight for shard in source.glob("*.safetensors") for name, weight in load_file(shard).items()}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_loads_its_own_weights_frozen(tiny_target, tmp_path, family):
    weights = take_weights(tiny_target(family), tmp_path / "bare")
    saved = next(weight for name, weight in weights.items() if name.endswith("embed_tokens.weight"))
    model = load(tiny_target(family), "bf16")
    assert torch.equal(model.get_input_embeddings().weight, saved.bfloat16())
    assert not model.training and not any(weight.requires_grad for weight in model.parameters())
    assert type(load(tmp_path / "bare", random_weights=True)) is type(model)


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_fp8_weights_are_expanded(tiny_target, tmp_path, precision, dtype):
    folder = tmp_path / "fp8"
    weights, expected = take_weights(tiny_target(), folder), {}
    for name in [name for name in weights if name.endswith("proj.weight")]:
        scales = 2.0 ** torch.randint(-9, -5, (weights[name].shape[0] // 16, weights[name].shape[1] // 16))
        spread = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
        weights[name] = (weights[name] / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = scales
        expected[name] = (weights[name].float() * spread).to(dtype)
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    (folder / "config.json").write_text(json.dumps(config))
    loaded = load(folder, precision).state_dict()
    torch.testing.assert_close({name: loaded[name] for name in expected}, expected, rtol=0, atol=0)


def test_mistakes_name_their_cause(tiny_target, tmp_path):
    with pytest.raises(UserError, match="no model config"):
        load(tmp_path)
    folder = tmp_path / "target"
    weights = take_weights(tiny_target(), folder)
    (folder / "pytorch_model.bin").write_bytes(b"never opened")
    with pytest.raises(UserError, match="safetensors"):
        load(folder)
    del weights["model.norm.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"lacks 1 .* model\.norm\.weight"):
        load(folder)
    with pytest.raises(UserError, match=r"(?s)140\.0 GiB.*generate\.endpoint.*eval --endpoint"):
        require_gpu_memory("large", 140 * 2**30, 79 * 2**30)


def test_stop_tokens_join_the_generation_config_and_the_tokenizer(tiny_target, tmp_path):
    folder = shutil.copytree(tiny_target(), tmp_path / "target")
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    assert load(folder).generation_config.eos_token_id == [5, 6]
    assert target_at(folder).eos_token_ids == {5, 6, 257}
    (folder / "generation_config.json").unlink()
    assert target_at(folder).eos_token_ids == {257}


@pytest.mark.parametrize("random_weights", [False, True])
def test_the_config_is_read_once_and_never_changed(tiny_target, tmp_path, monkeypatch, random_weights):
    def declare_fp8(_, config):
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 16]}

    folder = rewrite(tiny_target("llama"), tmp_path / "m", declare_fp8)
    (folder / "generation_config.json").unlink()
    target = target_at(folder, random_weights=random_weights)
    before = copy.deepcopy(vars(target.hf_config))
    assert before["quantization_config"] and before["tie_word_embeddings"]
    monkeypatch.delattr("ds_dflash.target.model.read_hf_config")
    cpu = torch.device("cpu")
    assert target.facts.num_layers == 6 and target.eos_token_ids == {257}
    target.require_decodable()
    target.check_weights()
    target.load(cpu, "bf16")
    target.load_stage(range(1, 3), (1,), False, "bf16", cpu, Compiler("none", cpu))
    target.load_embedding_and_head(torch.float32, cpu)
    target.save_merged(tmp_path / "merged")
    assert vars(target.hf_config) == before
