"""What an export holds, how it replaces an earlier one, and what reading refuses."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from ds_dflash.errors import UserError
from ds_dflash.exports import files
from ds_dflash.exports.files import load_drafter, read_shape, read_weights
from tests.saved_drafters import VARIANTS, export, make_drafter, make_shape

LAYER = [
    "input_layernorm",
    "post_attention_layernorm",
    *(f"self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm")),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
]
BACKBONE = {
    f"{name}.weight" for name in ["fc", "hidden_norm", "norm", *(f"layers.{i}.{n}" for i in (0, 1) for n in LAYER)]
}
# As the loaders of vLLM 0.33 and SGLang 0.5.23 name them.
EXTRA_TENSORS = {
    "dflash": {},
    "dflash2": {
        "candidate_selector.predecessor_codebook": [288, 6],
        "candidate_selector.successor_codebook": [288, 6],
        "candidate_selector.hidden_projection.weight": [6, 32],
        **{
            f"layers.{layer}.{side}_conv.{name}": size
            for layer in (0, 1)
            for side in ("attention", "mlp")
            for name, size in (("base_kernel", [2, 2, 32]), ("kernel_projection.weight", [16, 32]))
        },
    },
    "dspark": {
        "markov_head.markov_w1.weight": [288, 6],
        "markov_head.markov_w2.weight": [288, 6],
        "confidence_head.proj.weight": [1, 38],
        "confidence_head.proj.bias": [1],
    },
}
SHARED = {"block_size": 4, "mask_token_id": 280, "target_layer_ids": [1, 3]}
# llama.cpp's converter gives a drafter that states no scale that of a Gemma target.
NESTED = {**SHARED, "input_embedding_scale": 1}
KEYS = {
    "dflash": {"architectures": ["DFlashDraftModel"], "dflash_config": NESTED},
    "dflash2": {"architectures": ["DFlash2DraftModel"], "dflash_config": {**NESTED, **VARIANTS["dflash2"]}},
    "dspark": {
        "architectures": ["Qwen3DSparkModel"],
        "dflash_config": NESTED,
        "markov_rank": 6,
        "markov_head_type": "vanilla",
        "sample_from_anchor": True,
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    },
}


@pytest.fixture
def folder(tmp_path):
    return Path(export(make_drafter(), tmp_path / "drafter"))


def edit_config(folder, without=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in without}
    (folder / "config.json").write_text(json.dumps(kept | changes))
    return str(folder)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_export_has_the_names_and_keys_that_engines_read(tmp_path, variant):
    export(make_drafter(variant), tmp_path, dtype=torch.bfloat16)
    assert contents(tmp_path).keys() == {"model.safetensors", "config.json", "README.md"}
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    tensors, config = load_file(tmp_path / "model.safetensors"), json.loads((tmp_path / "config.json").read_text())
    assert tensors.keys() >= BACKBONE
    assert {name: list(tensors[name].shape) for name in tensors.keys() - BACKBONE} == EXTRA_TENSORS[variant]
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16}
    common = {"model_type": "qwen3", "dtype": "bfloat16", "head_dim": 12, "num_target_layers": 6, "rope_theta": 321.0}
    expected = {**common, **SHARED, **KEYS[variant], "use_sliding_window": False, "sliding_window": 1024}
    assert {key: config[key] for key in expected} == expected
    assert AutoConfig.from_pretrained(tmp_path).rope_parameters == {"rope_type": "default", "rope_theta": 321.0}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("sliding", "causal", "said"), [((0, 1), (), False), ((1,), (), False), ((0, 1), (0, 1), True), ((1,), (1,), None)]
)
def test_a_window_is_stated_in_every_engines_spelling(tmp_path, variant, sliding, causal, said):
    drafter = make_drafter(variant, sliding_window=6, sliding_layers=sliding, causal_layers=causal)
    source = export(drafter, tmp_path)
    config = AutoConfig.from_pretrained(source)
    assert config.sliding_window == 6
    assert [kind == "sliding_attention" for kind in config.layer_types] == [0 in sliding, 1 in sliding]
    assert getattr(config, "is_causal", None) is config.dflash_config.get("causal") is said
    assert read_shape(source) == drafter.shape


@pytest.mark.parametrize("variant", VARIANTS)
def test_reading_gives_back_what_was_saved(tmp_path, variant):
    drafter = make_drafter(variant, sliding_window=6, sliding_layers=(1,), embedding_scale=3.0)
    source = export(drafter, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["is_causal"] is False
    assert read_shape(source) == drafter.shape
    torch.testing.assert_close(read_weights(source), drafter.state_dict(), atol=0, rtol=0)
    loaded = load_drafter(source, "cpu", torch.bfloat16)
    assert not loaded.training
    assert {weight.dtype for weight in loaded.parameters()} == {torch.bfloat16}
    assert torch.equal(loaded.rotary.frequencies, drafter.rotary.frequencies)


def test_a_new_export_keeps_what_the_user_added_or_edited(folder):
    (folder / "drafter.gguf").write_text("converted")
    for edit in ("first", "second"):
        (folder / "README.md").write_text(edit)
        export(make_drafter("dspark"), folder)
    export(make_drafter("dflash2"), folder)
    assert load_drafter(str(folder), "cpu", torch.float32).shape.variant == "dflash2"
    theirs = {
        name: text for name, text in contents(folder).items() if name not in (files.WEIGHTS, files.CONFIG, files.CARD)
    }
    assert theirs == {"drafter.gguf": b"converted", "README.md.edited-1": b"first", "README.md.edited-2": b"second"}


def test_a_failed_export_leaves_the_earlier_one(folder, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    before = contents(folder)
    monkeypatch.setattr(files, "save_file", fill_the_disk)
    with pytest.raises(UserError, match="No space left"):
        export(make_drafter("dspark"), folder)
    assert contents(folder) == before


@pytest.mark.parametrize("renames", [0, 1, 2])
def test_an_interrupted_export_never_pairs_weights_with_another_config(folder, monkeypatch, renames):
    real, allowed = Path.replace, iter(range(renames))

    def replace(self, destination):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return real(self, destination)

    other = make_drafter(mask_token_id=281)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace)
        export(other, folder)
    with pytest.raises(UserError, match=r"has no config\.json"):
        read_shape(str(folder))
    assert read_shape(export(other, folder)) == other.shape


def test_other_folders_are_left_alone(folder, tmp_path, tiny_target):
    save_file(load_file(folder / "model.safetensors"), tmp_path / "published")
    (tmp_path / "published").replace(folder / "model.safetensors")
    for place in folder, shutil.copytree(tiny_target(), tmp_path / "model"):
        before = contents(place)
        with pytest.raises(UserError, match="left alone"):
            export(make_drafter(), place)
        assert contents(place) == before
    with pytest.raises(UserError, match="left alone"):
        export(make_drafter(), folder / "config.json")


@pytest.mark.parametrize(
    ("without", "changes", "expected"),
    [
        (["dflash_config"], {}, {}),
        (SHARED, {}, {}),
        (["rope_parameters"], {"rope_scaling": None, "eos_token_id": [257, 3]}, {}),
        (["rope_theta"], {}, {}),
        (["rope_theta"], {"rope_parameters": {"full_attention": {"rope_theta": 321.0}}}, {}),
        (
            ["rope_parameters"],
            {"rope_scaling": {"type": "linear", "factor": 2.0}},
            {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 321.0}},
        ),
        (["dflash_config", "target_layer_ids", "layer_types"], {"sliding_window": None}, {}),
        (
            ["dflash_config", "target_layer_ids"],
            {"eagle_aux_hidden_state_layer_ids": [1, 3]},
            {"target_layer_ids": (0, 2)},
        ),
    ],
)
def test_older_configs_are_read(folder, without, changes, expected):
    assert read_shape(edit_config(folder, without, **changes)) == make_shape(**expected)


@pytest.mark.parametrize(
    ("without", "changes", "message"),
    [
        (["rope_theta", "rope_parameters"], {}, "has no 'rope_theta'"),
        (["dflash_config", "mask_token_id"], {}, "has no 'mask_token_id'"),
        ([], {"architectures": ["LlamaForCausalLMEagle3"]}, "LlamaForCausalLMEagle3"),
        ([], {"speculators_model_type": "eagle3"}, "speculators 'eagle3'"),
        ([], {"attention_bias": True}, r"q_proj\.bias is missing"),
        ([], {"mlp_bias": True}, "mlp_bias"),
        ([], {"rope_scaling": {"type": "longrope"}}, "rope_type 'longrope'"),
        ([], {"rope_scaling": {"type": "yarn", "rope_type": "default"}}, "type = 'yarn' but rope_type = 'default'"),
        (["rope_theta"], {"rope_scaling": {"type": "linear", "factor": 2}}, "has no 'rope_theta'"),
        ([], {"rope_scaling": {"type": "llama3", "factor": 8.0}}, "low_freq_factor"),
        ([], {"rope_scaling": {"type": "linear", "factor": 0.0}}, "no finite angles"),
        ([], {"rope_scaling": {"type": "yarn", "factor": 2.0, "attn_factor": 0.9}}, "attn_factor"),
        ([], {"rope_parameters": {"rope_dim": 6}}, "rope_dim = 6"),
        ([], {"dflash_config": {"use_hc": True}}, "use_hc"),
        ([], {"dflash_config": {"attention_modes": ["gqa", "mla"]}}, "attention_mode = 'mla'"),
        ([], {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ([], {"eagle_aux_hidden_state_layer_ids": [1, 3]}, "name different layers"),
        (["layer_types"], {"num_hidden_layers": 10**8}, "over the limit of 1,024"),
        ([], {"hidden_act": "gelu"}, "hidden_act"),
        ([], {"partial_rotary_factor": 0.25}, "partial_rotary_factor"),
        ([], {"rope_parameters": {"mrope_section": [2, 2, 2]}}, "mrope_section"),
        ([], {"rope_parameters": {"rope_type": "dynamic"}}, "rope_type 'dynamic'"),
        ([], {"rope_parameters": {"rope_type": "yarn"}}, "rope_parameters"),
        ([], {"rope_parameters": {"rope_theta": "big"}}, "rope_theta"),
        ([], {"dflash_config": {"attention_value_scale": 0.5}}, "attention_value_scale"),
        ([], {"dflash_config": {"projector_type": "domino"}}, "projector_type"),
        ([], {"dflash_config": {"target_layer_ids": [-1, 2]}}, "taps target layers"),
        ([], {"dflash_config": {"mask_token_id": 288}}, "mask_token_id = 288"),
        ([], {"dflash_config": {"block_size": 1}}, "block_size = 1"),
        ([], {"dflash_config": [1]}, "wrong type"),
        ([], {"layer_types": ["sliding_attention"] * 2}, "use_sliding_window"),
        ([], {"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ([], {"intermediate_size": "wide"}, "intermediate_size"),
        ([], {"intermediate_size": 64}, r"gate_proj.weight has size \[48, 32\]"),
    ],
)
def test_what_we_would_compute_differently_is_refused_by_name(folder, without, changes, message):
    with pytest.raises(UserError, match=message):
        read_weights(edit_config(folder, without, **changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers.0.self_attn.q_proj.bias": torch.zeros(48)}, r"such as layers\.0\.self_attn\.q_proj\.bias"),
        ({"norm.weight": None}, r"norm\.weight is missing"),
        ({"norm.weight": torch.full((32,), torch.nan)}, "NaN"),
        ({"fc.weight": torch.zeros(32, 64, dtype=torch.float8_e4m3fn)}, "quantised"),
    ],
)
def test_wrong_tensors_are_refused_by_name(folder, changes, message):
    tensors = {**load_file(folder / "model.safetensors"), **changes}
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    with pytest.raises(UserError, match=message):
        read_weights(str(folder))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "pickled"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut short"), "header"),
        (lambda f: (f / "config.json").write_text("{"), "not JSON"),
        (lambda f: (f / "mask_embedding.pt").touch(), "mask_embedding"),
    ],
)
def test_damaged_folders_are_refused(folder, damage, message):
    damage(folder)
    with pytest.raises(UserError, match=message):
        read_weights(str(folder))


def test_a_wrong_path_gets_a_pointer(folder):
    for source, message in (
        (folder.parent, "the run's drafter is"),
        (folder / "config.json", "a file"),
        (folder / "x", "no such"),
    ):
        with pytest.raises(UserError, match=message):
            read_shape(str(source))


def test_a_hub_name_fetches_only_the_files_needed(folder, monkeypatch):
    fetched = []

    def download(repository, name):
        if repository != "owner/drafter" or not (folder / name).exists():
            raise EntryNotFoundError(name)
        fetched.append(name)
        return str(folder / name)

    monkeypatch.setattr(files, "hf_hub_download", download)
    assert read_shape("owner/drafter") == make_shape()
    assert fetched == ["config.json"]
    torch.testing.assert_close(read_weights("owner/drafter"), make_drafter().state_dict())
    assert set(fetched) == {"config.json", "model.safetensors"}
