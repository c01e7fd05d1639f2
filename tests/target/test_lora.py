"""An adapter's folder as the target gives what peft computes with it."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

import ds_dflash
from ds_dflash.errors import UserError
from ds_dflash.target import merged
from tests import tiny
from tests.stress.published_forms import feature_error, go_through, load_plain, save_compressed, save_lora
from tests.target.checkpoints import edit_json, load, target_at

ENDS = ["embed_tokens", "lm_head"]
ADAPTERS = {
    "plain": {},
    "rslora and patterns": {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.mlp\..*": 30}},
    "dora": {"use_dora": True},
    "on the embedding": {"target_modules": ["embed_tokens", "v_proj"]},
    "on the head": {"target_modules": ["lm_head"]},
    "on both ends as one": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "added tokens": {"added_tokens": 3},
    "added tokens, ends trained": {"added_tokens": 3, "modules_to_save": ENDS},
    "added tokens, embedding trained": {"added_tokens": 3, "modules_to_save": ["embed_tokens"]},
    "added tokens, head trained": {"added_tokens": 3, "modules_to_save": ["lm_head"]},
    "embedding trained": {"modules_to_save": ["embed_tokens", "norm"]},
    "ends trained as one": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "some tokens trained": {"trainable_token_indices": [0, 287]},
    "added tokens trained": {"added_tokens": 2, "trainable_token_indices": {"embed_tokens": [288, 289]}},
}
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture
def adapter(tiny_target, tmp_path):
    save_lora(tiny_target(), tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize("family", ["llama", "qwen3"], ids=["tied", "untied"])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_features_and_teacher_are_pefts(tiny_target, tmp_path, family, kind):
    assert feature_error(tmp_path, save_lora(tiny_target(family), tmp_path, **ADAPTERS[kind])) < 1e-4


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3_text"])
def test_an_adapter_of_a_text_path_or_a_scaled_embedding(tiny_target, tmp_path, family):
    reference = save_lora(tiny_target(family), tmp_path, target_modules=["embed_tokens", "o_proj", "up_proj"])
    assert feature_error(tmp_path, reference) < 1e-4 < 0.01 < feature_error(tiny_target(family), reference)


def test_an_adapter_of_a_quantised_base(tiny_target, tmp_path, monkeypatch):
    save_compressed(tiny_target(), tmp_path / "int8", {"Linear": "W8A8"}).save_pretrained(tmp_path / "plain")
    reference = save_lora(tmp_path / "plain", tmp_path / "adapter")
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=str(tmp_path / "int8"))
    assert feature_error(tmp_path / "adapter", reference) < 1e-4
    monkeypatch.setattr(merged, "_SHARD_VALUES", 20_000)
    served = load_plain(ds_dflash.merge_target(tmp_path / "adapter", tmp_path / "merged"))
    torch.testing.assert_close(served.state_dict(), reference.merge_and_unload().state_dict())


def test_a_merged_multimodal_target_keeps_its_tower(tiny_target, tmp_path):
    save_lora(tiny_target("qwen3_5"), tmp_path / "adapter")
    folder = ds_dflash.merge_target(tmp_path / "adapter", tmp_path / "merged")
    _, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and feature_error(tmp_path / "adapter", load_plain(folder)) < 1e-4


def test_tokens_without_an_embedding_are_noted_and_their_prompts_skipped(adapter, run_config, tmp_path, capsys):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens([f"<new{number}>" for number in range(32)])
    tokenizer.save_pretrained(adapter)
    config = ds_dflash.load_config(
        run_config, [f"target.model={adapter}", "generate.max_new_tokens=2", "drafter.mask_token_id=287"]
    )
    assert "has 290 tokens, but the target's embedding only 288" in " ".join(ds_dflash.check(config, ranks=2).split())
    (tmp_path / "p.jsonl").write_text('{"prompt": "a"}\n{"prompt": "<new31>"}\n')
    assert len(ds_dflash.generate(config, tmp_path / "p.jsonl", tmp_path / "out.jsonl").read_text().splitlines()) == 1
    assert "token id 289 is outside the target's vocabulary of 288" in capsys.readouterr().out


def test_an_adapter_of_a_shallower_base_is_noted(adapter, tmp_path):
    assert len(target_at(adapter).check_weights()) == 1
    deeper = tiny.save_target(tmp_path / "deeper", num_hidden_layers=7)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(deeper))
    assert "nothing for its base's last layer" in target_at(adapter).check_weights()[1]


def test_added_tokens_reach_every_command(tiny_target, tmp_path, chats, monkeypatch, capsys):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    reference = save_lora(tiny_target("llama"), tmp_path / "lora", added_tokens=3, modules_to_save=ENDS)
    target = target_at(tmp_path / "lora")
    assert target.facts.vocab_size == len(target.tokenizer) == tiny.VOCAB + 3
    embedding, head = target.load_embedding_and_head(torch.float32, torch.device("cpu"))
    assert torch.equal(embedding, reference.get_input_embeddings().weight) and not torch.equal(embedding, head)
    result, report = go_through(tmp_path / "lora", chats, tmp_path, 12, 2, {"mask_token_id": tiny.VOCAB + 2})
    assert ds_dflash.load_drafter(result.drafter).shape.vocab_size == tiny.VOCAB + 3 and report.accepted_length >= 1
    card = (result.drafter / "README.md").read_text()
    assert "vllm serve ./merged-target " in card and "adapter of a local model" in card
    assert tmp_path.parent.name not in card
    monkeypatch.setenv("TARGET", str(tmp_path / "lora"))
    monkeypatch.chdir(tmp_path)
    exec(card.partition("```python")[2].partition("```")[0], {})
    assert feature_error(tmp_path / "lora", load_plain("merged-target")) < 1e-4
    assert len(target_at("merged-target").tokenizer) == tiny.VOCAB + 3
    with pytest.raises(UserError, match="exists already"):
        ds_dflash.merge_target("lora", "merged-target")
    assert "is a LoRA adapter" in capsys.readouterr().out


def test_another_adapter_of_one_base_is_another_target(tiny_target, adapter, tmp_path):
    save_lora(tiny_target(), tmp_path / "other", lora_alpha=7)
    folders = tiny_target(), adapter, tmp_path / "other"
    assert len({target_at(folder).fingerprint(None) for folder in folders}) == 3


def test_whole_weights_beside_an_adapter_are_used_and_that_is_said(tiny_target, adapter):
    shutil.copytree(tiny_target(), adapter, dirs_exist_ok=True)
    assert "not the adapter beside them" in target_at(adapter).check_weights()[0]
    torch.testing.assert_close(load(adapter).state_dict(), load_plain(tiny_target()).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type IA3, and only LORA"),
        ({"task_type": "SEQ_CLS"}, "task_type SEQ_CLS"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'.*merge_and_unload"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"use_something_new": True}, "use_something_new"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"r": 5}, r"matrices for .* its rank is 5"),
        ({"lora_alpha": None}, "no number for lora_alpha"),
        ({"base_model_name_or_path": None}, "names no base"),
        (
            {"base_model_name_or_path": "/moved/away"},
            "base '/moved/away' cannot be found: there is no such folder.*base_model_name_or_path",
        ),
    ],
)
def test_what_cannot_be_merged_is_refused_before_loading(adapter, settings, message):
    edit_json(adapter / "adapter_config.json", **settings)
    with pytest.raises(UserError, match=message):
        target_at(adapter).check_weights()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("layers.0.mlp.up_proj", "layers.0.mlp.other_proj", r"unread, such as .*other_proj\.lora_A"),
        ("layers.0.mlp.up_proj.lora_B", "layers.0.mlp.up_proj.lora_C", "only one of"),
        ("layers.5.", "layers.6.", r"layers\.6\..*no part of"),
        ("model.layers.", "transformer.h.", r"transformer\.h\..*no part of"),
    ],
)
def test_an_adapters_tensor_with_no_place_is_refused(adapter, old, new, message):
    path = adapter / "adapter_model.safetensors"
    save_file({name.replace(old, new): tensor.clone() for name, tensor in load_file(path).items()}, path)
    with pytest.raises(UserError, match=message):
        target_at(adapter).check_weights()


def test_a_pickled_adapter_is_never_opened(adapter):
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(UserError, match="pickled"):
        load(adapter)
