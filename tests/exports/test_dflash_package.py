"""The export against the authors' dflash package and transformers' DFlash assistant.

Speculative decoding gives the same text whatever is drafted, so these compare the drafts.
"""

import json
import random
import re
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from dflash.model import DFlash2DraftModel, DFlashDraftModel
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from ds_dflash import cli, fit
from ds_dflash.config.load import load_config
from ds_dflash.decoding.engine import Engine
from ds_dflash.drafter.layers import Rotary
from ds_dflash.evaluation.decode import speculate
from ds_dflash.exports.card import model_card
from ds_dflash.exports.files import load_drafter, read_weights
from ds_dflash.exports.format import from_config, to_config
from ds_dflash.images.urls import decode
from ds_dflash.run.resolve import resolve_run
from tests import tiny_vision
from tests.saved_drafters import (
    PROMPT,
    VARIANTS,
    export,
    make_drafter,
    make_shape,
    propose,
    random_features,
    scramble,
    side_by_side,
)
from tests.target.checkpoints import target_at

pytestmark = pytest.mark.slow
PEERS = {"dflash": DFlashDraftModel, "dflash2": DFlash2DraftModel}
WINDOW = {"sliding_window": 6, "sliding_layers": (0, 1)}
YARN = {"rope_type": "yarn", "rope_theta": 321.0, "factor": 4.0, "original_max_position_embeddings": 256}


@contextmanager
def verified_drafts(target):
    """Collects each of the target's inputs without its first token: the prompt's rest, then the drafts."""
    drafts = []

    def note(module, args, kwargs):
        drafts.append((args[0] if args else kwargs["input_ids"])[0, 1:].tolist())

    with target.register_forward_pre_hook(note, with_kwargs=True):
        yield drafts


def to_stop(draft):
    """Some versions of transformers verify nothing after a drafted stop token."""
    return draft[: draft.index(257) + 1] if 257 in draft else draft


def assert_same_drafts(drafter, peer, target):
    # The package shortens its last blocks, so it is given more room than is compared.
    ours = speculate(target, drafter, PROMPT, 12)
    with verified_drafts(target) as theirs:
        text = peer.spec_generate(target, torch.tensor([PROMPT]), 16, None)
    assert [one.draft for one in ours.rounds] == theirs[1 : 1 + len(ours.rounds)]
    assert ours.tokens == text[0, 20:32].tolist()
    assert len({tuple(one.draft) for one in ours.rounds}) > 3
    return ours.rounds


@pytest.mark.parametrize(
    ("family", "variant", "changes"),
    [
        ("qwen3", "dflash", {}),
        ("llama", "dflash", {"rope_parameters": YARN}),
        ("qwen3", "dflash", WINDOW),
        ("qwen3", "dflash", {**WINDOW, "sliding_layers": (1,)}),
        ("qwen3", "dflash", {"attention_bias": True}),
        ("qwen3", "dflash2", {}),
        ("qwen3", "dflash2", {"attention_bias": True}),
        ("qwen3", "dflash2", {**WINDOW, "conv_kernel_size": 3}),
        ("qwen3", "dflash2", {"logit_multiplier": 0.5, "logit_softcap": 1.5}),
        ("gemma3_text", "dflash", {"embedding_scale": 32**0.5}),
    ],
)
def test_draft_tokens_equal_the_dflash_packages(target_model, tmp_path, family, variant, changes):
    drafter = make_drafter(variant, **changes)
    peer, loading = PEERS[variant].from_pretrained(export(drafter, tmp_path), output_loading_info=True)
    assert not any(loading.values())
    rounds = assert_same_drafts(drafter, peer, target_model(family))
    if changes:
        plain = speculate(target_model(family), make_drafter(variant), PROMPT, 12).rounds
        assert plain != rounds, "the setting under test must matter to the drafts"


@pytest.mark.parametrize(
    "changes",
    [{}, {"sliding_window": 2}, {"causal_layers": (0, 1)}, {"sliding_layers": (1,), "causal_layers": (1,)}],
)
def test_logits_with_block_4_window_6_prefix_20(target_model, tmp_path, changes):
    target, drafter, features = target_model(), make_drafter(**{**WINDOW, **changes}), random_features(20)
    hidden = DFlashDraftModel.from_pretrained(export(drafter, tmp_path))(
        position_ids=torch.arange(24)[None],
        noise_embedding=target.get_input_embeddings()(torch.tensor([[9, 280, 280, 280]])),
        target_hidden=side_by_side(features),
    )
    expected = target.lm_head(hidden[0, 1:])
    torch.testing.assert_close(propose(drafter, target, features, 9)[1], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("variant", PEERS)
def test_a_sharded_checkpoint_of_the_package_loads(target_model, tmp_path, variant):
    config = Qwen3Config(
        vocab_size=288,
        hidden_size=32,
        intermediate_size=40,
        num_hidden_layers=3,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=8,
        use_sliding_window=True,
        sliding_window=5,
        max_window_layers=2,
        num_target_layers=6,
        block_size=5,
        dflash_config={"mask_token_id": 270, **VARIANTS[variant]},
    )
    peer = scramble(PEERS[variant](config))
    peer.save_pretrained(tmp_path, max_shard_size=20_000)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    drafter = load_drafter(str(tmp_path), "cpu", torch.float32)
    assert (drafter.shape.target_layer_ids, drafter.shape.causal_layers) == ((1, 2, 3), (2,))
    assert_same_drafts(drafter, peer, target_model())


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {}),
        ("gemma3_text", {"embedding_scale": 32**0.5}),
        ("qwen3", WINDOW),
        ("qwen3", {**WINDOW, "sliding_layers": (1,)}),
        ("qwen3", {**WINDOW, "causal_layers": (0, 1)}),
    ],
)
def test_the_cards_transformers_code_gives_our_draft_tokens(
    tiny_target, target_model, tmp_path, monkeypatch, family, changes
):
    monkeypatch.setenv("DRAFTER", str(tmp_path))
    monkeypatch.setenv("TARGET", str(tiny_target(family)))
    drafter = make_drafter(**changes)
    card = Path(export(drafter, tmp_path, tiny_target(family)), "README.md").read_text()
    code = re.search("```python\n(.*?)\n```", card, re.DOTALL)[1].replace('device_map="auto"', 'device_map="cpu"')
    names = {}
    exec(code, names)
    prompt, target = names["inputs"]["input_ids"], names["target"]
    with verified_drafts(target) as theirs:
        target.generate(prompt, assistant_model=names["drafter"], speculation_type="dflash", max_new_tokens=16)
    if "sliding_window" in changes:
        # As the card says, its window is one position wider, and no layer is causal.
        drafter = make_drafter(**{**changes, "sliding_window": 7, "causal_layers": ()})
    ours = speculate(target_model(family), drafter, prompt[0].tolist(), 10)
    assert [to_stop(one.draft) for one in ours.rounds] == [to_stop(one) for one in theirs[1 : 1 + len(ours.rounds)]]
    assert ours.tokens == names["output"][0, prompt.shape[1] :][:10].tolist()


@pytest.mark.parametrize("family", ["idefics3", "smolvlm", "mistral3"])
def test_the_cards_transformers_code_gives_our_draft_tokens_behind_an_image(tmp_path, monkeypatch, family):
    folder = tiny_vision.save_target(tmp_path / "target", family)
    monkeypatch.setenv("TARGET", str(folder))
    drafter = make_drafter(vocab_size=tiny_vision.VOCAB, num_target_layers=4, target_layer_ids=(0, 2))
    monkeypatch.setenv("DRAFTER", export(drafter, tmp_path / "drafter"))
    card = model_card(drafter.shape, str(folder), {}, family)
    assert "That server takes only text" in card
    code = re.search("```python\n(.*?)\n```", card, re.DOTALL)[1].replace('device_map="auto"', 'device_map="cpu"')
    names = {}
    exec(code, names)

    target, url, cpu = target_at(folder), tiny_vision.picture(48, 16), torch.device("cpu")
    processor = target.image_processor
    inputs, _ = processor.process([decode(url)], around="What is it?")
    with verified_drafts(names["target"]) as theirs:
        options = {"assistant_model": names["drafter"], "speculation_type": "dflash", "eos_token_id": []}
        names["target"].generate(**inputs, **options, max_new_tokens=16)
    prompt, _images = processor.label(inputs["input_ids"][0].tolist(), [url])
    vision = target.load_vision(processor.table, "fp32", cpu)
    options = {"batch_size": 1, "context_tokens": 128, "backend": "none"}
    engine = Engine(target.load(cpu, "fp32"), drafter=drafter, vision=vision, **options)
    engine.submit(0, prompt, 10, 0)
    (ours,) = engine.drain()
    assert [one.draft for one in ours.rounds] == theirs[1 : 1 + len(ours.rounds)]
    assert len({tuple(one.draft) for one in ours.rounds}) > 3


def test_every_spelling_of_scaled_rope_gives_the_packages_angles():
    rng, positions = random.Random(0), torch.arange(0, 1024, 37)
    kinds = {
        "linear": {},
        "llama3": {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
        "yarn": {"beta_fast": 8.0, "truncate": False, "attention_factor": 1.1, "mscale": 0.7, "mscale_all_dim": 1.0},
    }
    for _ in range(60):
        kind, config = rng.choice(list(kinds)), to_config(make_shape(), "float32")
        rope = {key: value for key, value in kinds[kind].items() if kind == "llama3" or rng.random() < 0.5}
        rope |= {rng.choice(["type", "rope_type"]): kind, "factor": 4.0, "original_max_position_embeddings": 256}
        rope |= rng.choice([{}, {"rope_theta": 77.0}])
        config |= rng.choice([{}, {"rope_parameters": None}]) | {rng.choice(["rope_scaling", "rope_parameters"]): rope}
        config |= rng.choice([{}, {"original_max_position_embeddings": 64}])
        ours = Rotary(from_config(config))(positions)
        theirs = Qwen3RotaryEmbedding(Qwen3Config.from_dict(config))(torch.zeros(1), positions[None])
        torch.testing.assert_close(ours, tuple(each[0, :, :6] for each in theirs), msg=str(config))


def test_yarn_and_biases_survive_a_warm_start_its_checkpoint_and_its_export(target_model, run_config, tmp_path):
    source, run = tmp_path / "published", tmp_path / "run"
    config = Qwen3Config.from_dict(to_config(make_shape(attention_bias=True), "float32"))
    scramble(DFlashDraftModel(config)).save_pretrained(source)
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    stored = json.loads((source / "config.json").read_text()) | {"rope_theta": 321.0, "rope_scaling": scaling}
    (source / "config.json").write_text(json.dumps(stored))
    assert_same_drafts(load_drafter(source), DFlashDraftModel.from_pretrained(source), target_model())

    settings = [f"output_dir={run}", "train.max_steps=1", "train.lr=0.001", f"drafter={{init_from: {source}}}"]
    fit(load_config(run_config, settings))
    assert cli.main(["export", str(run / "checkpoints/step-1"), "--out", str(tmp_path / "again")]) == 0
    assert "yes (for qwen3 targets" in (tmp_path / "again/README.md").read_text()
    trained = load_drafter(tmp_path / "again")
    assert (trained.shape.rope_parameters, trained.shape.attention_bias) == (YARN, True)
    before = read_weights(str(source))
    for name in ("q_proj", "kv_proj", "o_proj"):
        bias = f"layers.0.{name}.bias"
        assert 0 < (trained.state_dict()[bias] - before[bias]).abs().max() < 0.002
    assert_same_drafts(trained, DFlashDraftModel.from_pretrained(run / "drafter"), target_model())

    # A resumed run may drop ``init_from``, and no config key holds these.
    resumed = resolve_run(
        load_config(run / "config.yaml", ["drafter.init_from=null", f"output_dir={run}"]), [0]
    ).resolved.shape
    assert (resumed.rope_parameters, resumed.attention_bias, resumed.mask_token_id) == (YARN, True, 280)
