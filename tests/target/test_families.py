"""A sample of the types that ``tests.stress.every_family`` goes through, and the check that refuses the others."""

import re

import numpy as np
import pytest
import torch
from transformers.models.qwen3 import modeling_qwen3

import ds_dflash
from ds_dflash.compiler import Compiler
from ds_dflash.decoding.engine import Engine
from ds_dflash.errors import UserError
from tests import tiny
from tests.jobs import REPOSITORY
from tests.stress.every_family import MATCHES, judge
from tests.stress.published_forms import go_through
from tests.target.checkpoints import load, target_at
from tests.target.miniatures import REACH, save_tiny

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")
GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
SAMPLE = {
    **dict.fromkeys(["gemma4", "gemma4_unified", "mistral3", "qwen3_vl", "qwen3_vl_moe", "qwen2_5_vl"], (MATCHES,) * 2),
    **dict.fromkeys(
        ["deepseek_v3", "glm4", "glm4_moe", "glm4_moe_lite", "qwen3_next", "qwen2_moe", "mistral"], (MATCHES,) * 2
    ),
    **dict.fromkeys(["stablelm", "nemotron", "minimax_m2", "granite", "olmo", "cohere2", "ministral3"], (MATCHES,) * 2),
    "falcon": ("does not hand a layer's output|cannot be replaced", f"{MATCHES}|attention interface"),
    "opt": ("no RoPE base", MATCHES),
    "minimax": ("leak through its linear_attention", "no cache for its linear_attention"),
    "llama4_text": ("chunked_attention",) * 2,
    "gemma3n_text": ("more than the residual stream", "several residual streams"),
    "jamba": ("leak through", MATCHES),
    "doge": ("another mask",) * 2,
    "whisper": ("no RoPE base", "differs in"),
}


def listed():
    """From the table in the docs: for each type, whether it trains and whether it decodes."""
    rows = re.findall(
        r"^\| (yes|refused) \| (yes|refused) \| \d+: (.*) \|$", (REPOSITORY / "docs/targets.md").read_text(), re.M
    )
    return {name: [trains == "yes", decodes == "yes"] for trains, decodes, names in rows for name in names.split(", ")}


@pytest.mark.parametrize("model_type", SAMPLE)
def test_a_type_matches_transformers_or_is_refused_as_the_docs_say(tmp_path, model_type):
    save_tiny(tmp_path, model_type)
    verdicts = judge(tmp_path)
    assert all(map(re.search, SAMPLE[model_type], verdicts)), verdicts
    # Older releases of transformers have Falcon's attention in a form of its own.
    assert model_type == "falcon" or listed()[model_type] == [verdict == MATCHES for verdict in verdicts]


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gemma4_text", GEMMA4_MOE | {"num_global_key_value_heads": 1, "final_logit_softcapping": 3.0}),
        ("llama", {"sliding_window": 5}),
        ("qwen3", {"sliding_window": 5, "use_sliding_window": False}),
        ("qwen2_moe", {"sliding_window": 5, "use_sliding_window": True, "layer_types": None}),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": REACH}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": REACH}),
    ],
    ids=["gemma 4 with experts", "stray window", "unused window", "window in the mask", "longrope", "dynamic"],
)
def test_a_variant_matches_transformers(tmp_path, model_type, changes):
    save_tiny(tmp_path, model_type, **changes)
    assert judge(tmp_path) == (MATCHES, MATCHES)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "olmo_hybrid"])
def test_recurrent_layers_run_on_the_cpu_of_a_machine_with_gpu_kernels(tmp_path, model_type):
    save_tiny(tmp_path, model_type)
    assert judge(tmp_path) == (MATCHES, MATCHES)


def test_gemma_4_with_shared_keys_decodes_but_does_not_train(tmp_path):
    save_tiny(tmp_path, "gemma4_text", num_kv_shared_layers=2, hidden_size_per_layer_input=8)
    training, decoding = judge(tmp_path)
    assert "with num_kv_shared_layers" in training and decoding == MATCHES


def test_a_module_whose_config_is_a_number_is_no_crash(tmp_path):
    save_tiny(tmp_path, "idefics")
    assert all(verdict == MATCHES or verdict.startswith("target.model: this idefics") for verdict in judge(tmp_path))


def test_no_context_is_decoded_beyond_a_change_of_angles(tmp_path, chats):
    save_tiny(tmp_path, "phi3", rope_parameters=LONGROPE, original_max_position_embeddings=REACH)
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(UserError, match=f"angles change beyond {REACH} tokens"):
        Engine(load(tmp_path), context_tokens=REACH + 1)
    config = {"target": {"model": str(tmp_path)}, "generate": {"context_tokens": REACH + 1}}
    with pytest.raises(UserError, match=f"only {REACH} positions"):
        ds_dflash.generate(config, chats, tmp_path / "out.jsonl")


@pytest.mark.parametrize(("model_type", "changes"), [("gemma4", GEMMA4_MOE), ("qwen3_vl", {})])
def test_a_multimodal_target_generates_trains_and_is_measured(tmp_path, chats, monkeypatch, model_type, changes):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    save_tiny(tmp_path / "m", model_type, **changes)
    tiny.byte_tokenizer().save_pretrained(tmp_path / "m")
    result, report = go_through(tmp_path / "m", chats, tmp_path, tokens=12, steps=2)
    assert result.steps == 2 and report.accepted_length >= 1


@pytest.mark.parametrize("model_type", ["gemma4", "qwen3_5_text"])
def test_one_rows_graphs_serve_other_conversations(tmp_path, model_type):
    save_tiny(tmp_path, model_type)
    compiler, positions = Compiler("aot_eager", CPU), np.arange(20)
    stages = [
        target_at(tmp_path).load_stage(range(4), (), False, "bf16", CPU, each)
        for each in (compiler, Compiler("none", CPU))
    ]
    try:
        stages[0].run(positions, positions, None, torch.empty(0))
        with torch.compiler.set_stance("fail_on_recompile"):
            torch.testing.assert_close(
                *(stage.run(positions + 1, positions % 7, None, torch.empty(0)) for stage in stages)
            )
    finally:
        compiler.forget()


def shifted(x):
    return x + torch.nn.functional.pad(x, (0, 0, 1, -1))


def by_place_in_row(x):
    return x * (1 + torch.arange(x.shape[1])[:, None]).to(x.dtype)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("part", "fault", "message"),
    [
        ("Qwen3MLP", shifted, r"mlp of layer \d differs in 5 of \d+ tokens"),
        ("Qwen3MLP", by_place_in_row, r"mlp of layer \d differs"),
        ("Qwen3DecoderLayer", by_place_in_row, r"layer \d differs"),
    ],
)
def test_a_model_that_we_would_compute_differently_is_refused(
    tiny_target, monkeypatch, precision, part, fault, message
):
    """Nothing in its config shows it, and each stage finds it alone."""
    real = getattr(modeling_qwen3, part).forward
    monkeypatch.setattr(getattr(modeling_qwen3, part), "forward", lambda *args, **kwargs: fault(real(*args, **kwargs)))
    target = target_at(tiny_target())
    for layers in (range(2), range(2, 3), range(3, 6)):
        with pytest.raises(UserError, match=f"cannot be run on packed rows: against its own forward pass, .*{message}"):
            target.load_stage(layers, (), layers.stop == 6, precision, CPU, Compiler("none", CPU))
    model = load(tiny_target(), precision)
    with pytest.raises(UserError, match=f"cannot be decoded here: .*{message}.*generate.endpoint"):
        Engine(model, context_tokens=64)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_rounding_in_bf16_is_no_difference(tiny_target, family):
    stage = target_at(tiny_target(family)).load_stage(range(6), (), True, "bf16", CPU, Compiler("none", CPU))
    assert stage.dtype == torch.bfloat16
    assert len(Engine(load(tiny_target(family), "bf16"), context_tokens=64).generate([[1, 2]], 3)[0]) == 3


def test_weights_that_are_not_finite_are_named(tiny_target):
    model = load(tiny_target())
    model.model.layers[2].mlp.up_proj.weight[0, 0] = torch.nan
    with pytest.raises(UserError, match="mlp of layer 2 is not finite"):
        Engine(model, context_tokens=64)


REAL_HEADS = {
    "gemma4_text": {"head_dim": 256, "global_head_dim": 512, "num_global_key_value_heads": 1, **GEMMA4_MOE},
    "deepseek_v3": {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "head_dim": 64, "v_head_dim": 128},
    "mistral3": {"head_dim": 128},
    "qwen3_vl": {"head_dim": 128},
}


@pytest.mark.gpu
@pytest.mark.parametrize("part", ["stage", "decoder"])
@pytest.mark.parametrize("model_type", REAL_HEADS)
def test_published_head_sizes_run_compiled_on_a_gpu(tmp_path, model_type, part):
    torch.compiler.reset()
    save_tiny(tmp_path, model_type, **REAL_HEADS[model_type])
    target, gpu, tokens = target_at(tmp_path), torch.device("cuda"), np.arange(3, 259)
    model = target.load(gpu, "bf16")
    if part == "stage":
        stage = target.load_stage(range(4), (0,), False, "bf16", gpu, Compiler("inductor", gpu))
        stage.run(tokens, np.arange(256) % 128, None, features := torch.empty(1, 256, 64, device=gpu))
        theirs = model(torch.tensor(tokens, device=gpu).view(2, 128), output_hidden_states=True).hidden_states[1]
        assert ((features[0] - theirs.flatten(0, 1)).norm(dim=1) / theirs.flatten(0, 1).norm(dim=1)).median() < 0.08
    else:
        prompts = tokens.reshape(4, 64).tolist()
        responses = Engine(model, context_tokens=128, batch_size=4, cache_tokens=1024).generate(prompts, 8)
        both = torch.tensor(
            [prompt + response for prompt, response in zip(prompts, responses, strict=True)], device=gpu
        )
        # Rounding reorders near ties.
        assert (model(both).logits[:, 63:-1].topk(3).indices == both[:, 64:, None]).any(-1).float().mean() > 0.8
