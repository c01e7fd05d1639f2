"""Conversations that go through a stage in chunks give what each of their branches gives alone."""

import numpy as np
import pytest
import torch
from transformers.models.qwen3 import modeling_qwen3
from transformers.models.qwen3_next import modeling_qwen3_next

from ds_dflash.compiler import Compiler
from ds_dflash.errors import UserError
from ds_dflash.target.past import Chunk, Past
from ds_dflash.target.past_facts import past_bytes
from ds_dflash.torch_private import compile_counts, tensors_in
from tests import tiny
from tests.stress.every_family import their_model
from tests.target.checkpoints import target_at
from tests.target.miniatures import REACH, save_tiny
from tests.target.test_families import LONGROPE
from tests.target.trees import random_walk

CPU = torch.device("cpu")
ROW = 24
LONGEST = 70
LENGTHS = (5, LONGEST, 1, 3, 9, 30, 2)
TAPS = (0, 1, 2)
MINIATURES = {
    "own mixer": ("qwen3_next", {}),
    "latent attention": ("deepseek_v3", {}),
    "two attentions in a layer": ("diffllama", {}),
    "scaled by position": ("ministral3", {}),
    "longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": REACH}),
    "dynamic rope": (
        "llama",
        {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": REACH},
    ),
}
UNUSUAL_PASTS = {
    "heads for each expert": ("jetmoe", {}),
    "more heads in windows": ("mimo_v2_flash", {"sliding_window": 16}),
    "unlisted windows": ("mistral", {"sliding_window": 16}),
    "a window that is never read": ("llama", {"sliding_window": 16}),
}


@pytest.fixture
def folder(request, tiny_target, tmp_path):
    if request.param in tiny.FAMILIES:
        return tiny_target(request.param)
    model_type, changes = (MINIATURES | UNUSUAL_PASTS)[request.param]
    save_tiny(tmp_path, model_type, **changes)
    return tmp_path


def stage_of(folder, layers=range(3), device=CPU, compiler=None, precision="fp32", tokens=LONGEST, row=ROW):
    compiler = compiler or Compiler("none", device)
    stage = target_at(folder).load_stage(layers, TAPS, False, precision, device, compiler)
    stage.reserve_past(tokens, row)
    return stage


def errors(ours, theirs):
    return (ours.cpu() - theirs).norm(dim=-1) / theirs.norm(dim=-1)


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["qwen3", "qwen3_5", "gemma2", "gpt_oss", *MINIATURES], indirect=True)
def test_random_trees_in_two_stages_give_what_transformers_gives_for_each_branch(folder):
    model = their_model(folder)
    hidden = model.config.get_text_config().hidden_size
    first = stage_of(folder, range(1))
    second = stage_of(folder, range(1, 3))
    for seed in range(2):
        walk = random_walk(seed, LENGTHS, ROW)
        early, stream = walk.run(first, hidden)
        late, _ = walk.run(second, hidden, stream)
        assert errors(torch.cat([early, late]), walk.alone(model, TAPS)).max() < 1e-4


def run_chunks(stage, *chunks):
    positions = np.concatenate([start + np.arange(length) for start, length, *_ in chunks])
    return stage.run(
        positions + 3, positions, None, torch.empty(3, len(positions), stage._config.hidden_size), chunks=chunks
    )


@pytest.mark.parametrize("folder", ["qwen3_5", "gemma2"], indirect=True)
def test_a_row_of_whole_conversations_leaves_the_past_alone(folder):
    stage = stage_of(folder)
    positions = np.arange(2 * ROW)
    features = torch.empty(3, 2 * ROW, 32)
    run_chunks(stage, (0, ROW, False, 2 * ROW))
    stage.run(positions + 100, positions % 9, None, features)
    continued = run_chunks(stage, (ROW, ROW, False, 2 * ROW))
    assert errors(continued, stage.run(positions + 3, positions, None, features)[ROW:]).max() < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["qwen3_5", "gpt_oss"], indirect=True)
def test_no_depth_or_cut_needs_another_graph(folder):
    compiler = Compiler("aot_eager", CPU)
    try:
        before = compile_counts()["graphs"]
        stage = stage_of(folder, compiler=compiler)
        assert compile_counts()["graphs"] == before
        run_chunks(stage, (0, ROW, False, ROW))
        assert before < compile_counts()["graphs"] <= before + 2
        walk = random_walk(0, LENGTHS, ROW)
        with torch.compiler.set_stance("fail_on_recompile"):
            features, _ = walk.run(stage, 32)
    finally:
        compiler.forget()
    assert errors(features, walk.alone(their_model(folder), TAPS)).max() < 1e-4


def kept_bytes(stage):
    memories = [memory for layer in stage._past.layers.values() for memory in layer.values()]
    tensors = tensors_in([[memory.kv_cache, memory.snapshots] for memory in memories])
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


@pytest.mark.parametrize(
    "folder", ["qwen3", "qwen3_5", "gemma2", "two attentions in a layer", *UNUSUAL_PASTS], indirect=True
)
def test_the_past_has_the_size_that_is_planned_at_any_depth(folder):
    stage = stage_of(folder)
    sizes = set()
    for start in range(0, 60, 20):
        run_chunks(stage, (start, 10, False, 60), (start + 10, 5, True, 60), (start + 10, 5, False, 60))
        run_chunks(stage, (start + 15, 2, True, 60))
        sizes.add(kept_bytes(stage))
        run_chunks(stage, (start + 15, 5, False, 60))
    (size,) = sizes
    assert 0.9 < size / past_bytes(target_at(folder).hf_config, range(3), LONGEST, torch.float32) <= 1
    stage.shorten(1)
    assert 0 < kept_bytes(stage) < size / 2


@pytest.mark.parametrize(
    ("last", "problem"),
    [((4, 1), "has no past"), ((6, 1), "has no past"), ((3, 1), "has no past"), ((5, 6), "does not fit")],
    ids=["given up", "in an ended branch", "never kept", "too long"],
)
def test_a_chunk_whose_past_is_gone_is_not_computed(last, problem):
    past = Past(10)
    past.begin_pass([(0, 4, False, 9), (4, 2, True, 9), (6, 2, True, 9), (4, 1, False, 9)])
    with pytest.raises(AssertionError, match=problem):
        past.begin_pass([Chunk(*last, False, 9)])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_model_that_mixes_tokens_outside_the_past_is_refused(tiny_target, monkeypatch, precision):
    """Its layers shift tokens within each conversation, so a packed row is right and a chunk's start is not."""
    real = modeling_qwen3.Qwen3DecoderLayer.forward

    def forward(self, hidden_states, position_ids, **arguments):
        earlier = torch.nn.functional.pad(hidden_states, (0, 0, 1, -1)) * (position_ids > 0)[..., None]
        return real(self, hidden_states + earlier, position_ids=position_ids, **arguments)

    monkeypatch.setattr(modeling_qwen3.Qwen3DecoderLayer, "forward", forward)
    stage = target_at(tiny_target()).load_stage(range(2, 3), (), False, precision, CPU, Compiler("none", CPU))
    with pytest.raises(UserError, match=r"longer than a row: against its own forward pass, .*layer 2 differs"):
        stage.reserve_past(LONGEST, ROW)


@pytest.mark.parametrize("folder", ["own mixer"], indirect=True)
def test_a_mixer_without_a_cache_is_refused_before_weights_load(folder, monkeypatch):
    (folder / "model.safetensors").unlink()
    target_at(folder).require_long_conversations()
    monkeypatch.setattr(modeling_qwen3_next.Qwen3NextGatedDeltaNet, "forward", lambda self, hidden_states: None)
    with pytest.raises(UserError, match="longer than a row: its recurrent layers take no cache"):
        target_at(folder).require_long_conversations()


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.01), ("bf16", 0.08)])
@pytest.mark.parametrize(
    "folder", ["qwen3", "qwen3_5", "gemma2", "gpt_oss", "own mixer", "latent attention"], indirect=True
)
def test_the_compiled_gpu_path_matches_transformers(folder, precision, tolerance):
    torch.compiler.reset()
    gpu = torch.device("cuda")
    model = their_model(folder)
    stage = stage_of(folder, range(3), gpu, Compiler("inductor", gpu), precision, tokens=700, row=256)
    walk = random_walk(0, (5, 700, 1, 90, 300), 256)
    features, _ = walk.run(stage, model.config.get_text_config().hidden_size)
    # The median of each pass, since rounding may send a token to another expert.
    for part in errors(features, walk.alone(model, TAPS)).split(256, 1):
        assert part.median() < tolerance
