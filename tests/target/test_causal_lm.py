import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from ds_dflash.config.models import TargetConfig
from ds_dflash.errors import UserError
from ds_dflash.target.causal_lm import require_room
from ds_dflash.target.stop_tokens import stop_token_ids
from tests import tiny
from tests.target.checkpoints import load


def take_weights(source, folder):
    """Copy a target without its weights, and return those."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    return {name: weight for shard in source.glob("*.safetensors") for name, weight in load_file(shard).items()}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_loads_its_own_weights_frozen(tiny_target, tmp_path, family):
    weights = take_weights(tiny_target(family), tmp_path / "bare")
    saved = next(weight for name, weight in weights.items() if name.endswith("embed_tokens.weight"))
    model = load(tiny_target(family), torch.bfloat16)
    assert torch.equal(model.get_input_embeddings().weight, saved.bfloat16())
    assert not model.training and not any(weight.requires_grad for weight in model.parameters())
    assert type(load(tmp_path / "bare", random_weights=True)) is type(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fp8_weights_are_expanded(tiny_target, tmp_path, dtype):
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
    loaded = load(folder, dtype).state_dict()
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
    with pytest.raises(UserError, match=r"(?s)140\.0 GiB.*generate\.endpoint.*eval/accepted_length"):
        require_room(TargetConfig(model="large"), 140 * 2**30, 79 * 2**30)


def test_stop_tokens_join_the_generation_config_and_the_tokenizer(tiny_target, tmp_path):
    folder = shutil.copytree(tiny_target(), tmp_path / "target")
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    tokenizer = tiny.byte_tokenizer()
    assert stop_token_ids(load(folder), tokenizer) == {5, 6, 257}
    (folder / "generation_config.json").unlink()
    assert stop_token_ids(load(folder), tokenizer) == {257}
