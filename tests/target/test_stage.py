import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ds_dflash.compiler import Compiler
from ds_dflash.errors import UserError
from ds_dflash.target.linear_attention import allow_cpu
from tests import tiny
from tests.target.checkpoints import rewrite, target_at

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")
LENGTHS = (19, 1, 70, 12)
TOKENS = np.random.default_rng(0).integers(0, 256, sum(LENGTHS))
POSITIONS = np.concatenate([np.arange(length) for length in LENGTHS])
TAPS = (1, 3)


def stage_of(folder, layers=range(6), head=True, device=CPU, backend="none", precision="fp32", **settings):
    return target_at(folder, **settings).load_stage(layers, TAPS, head, precision, device, Compiler(backend, device))


def run(stage, incoming=None):
    features = torch.full((len(stage.taps), len(TOKENS), 32), torch.nan, device=stage.device)
    return features, stage.run(TOKENS, POSITIONS, incoming, features)


def unpacked(folder):
    """transformers' own hidden states and logits, for each conversation alone."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    allow_cpu(model)
    with torch.no_grad():
        outputs = [model(part[None], output_hidden_states=True) for part in torch.from_numpy(TOKENS).split(LENGTHS)]
    features = torch.stack([torch.cat([output.hidden_states[tap + 1][0] for output in outputs]) for tap in TAPS])
    return features, torch.cat([output.logits[0] for output in outputs])


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_packed_features_and_teacher_are_those_of_transformers(tiny_target, family):
    expected, logits = unpacked(tiny_target(family))
    stage = stage_of(tiny_target(family))
    features, stream = run(stage)
    torch.testing.assert_close(features, expected, atol=2e-4, rtol=1e-4)

    ids, probs = torch.empty(len(TOKENS), 5, dtype=torch.int32), torch.empty(len(TOKENS), 5)
    stage.predict(stream, ids, probs)
    torch.testing.assert_close(probs, logits.softmax(-1).topk(5).values, atol=1e-5, rtol=1e-3)
    torch.testing.assert_close(probs, logits.softmax(-1).gather(1, ids.long()), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_stages_together_are_the_whole_model(tiny_target, family):
    expected, expected_stream = run(stage_of(tiny_target(family)))
    stream, found = None, []
    for layers in (range(2), range(2, 3), range(3, 6)):
        features, stream = run(stage_of(tiny_target(family), layers, head=layers.stop == 6), stream)
        found.append(features)
    assert torch.equal(torch.cat(found), expected)
    assert torch.equal(stream, expected_stream)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_ends_are_the_targets_own(tiny_target, family):
    target = target_at(tiny_target(family))
    model = AutoModelForCausalLM.from_pretrained(target.config.model, dtype=torch.float32)
    embedding, head = target.load_embedding_and_head(torch.float32, CPU)
    tokens = torch.arange(256)
    assert torch.equal(head, model.get_output_embeddings().weight)
    torch.testing.assert_close(embedding[tokens] * target.facts.embedding_scale, model.get_input_embeddings()(tokens))


def test_the_text_model_inside_a_multimodal_gemma(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=tiny.SIZES | tiny.SLIDING, vision_config=vision)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    (expected, logits), stage = unpacked(tmp_path), stage_of(tmp_path)
    features, stream = run(stage)
    torch.testing.assert_close(features, expected, atol=2e-4, rtol=1e-4)
    ids, probs = torch.empty(len(TOKENS), 1, dtype=torch.int32), torch.empty(len(TOKENS), 1)
    stage.predict(stream, ids, probs)
    assert torch.equal(ids[:, 0].long(), logits.argmax(-1))


def test_a_stage_reads_only_its_own_layers(tiny_target, tmp_path):
    def keep_own(weights, _):
        for name in [
            name for name in weights if not name.startswith(("model.layers.2.", "model.layers.3.", "model.norm"))
        ]:
            del weights[name]

    incoming, folders = torch.randn(len(TOKENS), 32), (tiny_target(), rewrite(tiny_target(), tmp_path / "m", keep_own))
    assert torch.equal(*(run(stage_of(folder, range(2, 4), head=False), incoming)[1] for folder in folders))


def test_a_missing_weight_is_refused_not_made_up(tiny_target, tmp_path):
    folder = rewrite(tiny_target(), tmp_path / "m", lambda weights, _: weights.pop("model.layers.2.mlp.up_proj.weight"))
    with pytest.raises(UserError, match=r"lacks 1 of.*layers\.2\.mlp\.up_proj"):
        stage_of(folder)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "qwen3_5"])
def test_weights_published_in_fp8_load(tiny_target, tmp_path, family):
    def quantise(weights, config, store):
        for name in [name for name in weights if name.endswith("_proj.weight")]:
            blocks = weights[name].unflatten(1, (-1, 16)).unflatten(0, (-1, 16))
            scale = blocks.abs().amax((1, 3), keepdim=True) / 448
            cast = (blocks / scale).to(torch.float8_e4m3fn)
            weights[name] = (cast if store else cast.float() * scale).reshape(weights[name].shape)
            if store:
                weights[name + "_scale_inv"] = scale[:, 0, :, 0].contiguous()
        if store:
            config["quantization_config"] = {
                "quant_method": "fp8",
                "fmt": "e4m3",
                "activation_scheme": "dynamic",
                "weight_block_size": [16, 16],
            }

    stored = rewrite(tiny_target(family), tmp_path / "fp8", lambda *parts: quantise(*parts, store=True))
    rounded = rewrite(tiny_target(family), tmp_path / "rounded", lambda *parts: quantise(*parts, store=False))
    features, _ = run(stage_of(stored, range(4), head=False))
    torch.testing.assert_close(features, unpacked(rounded)[0], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5", "gemma3_text"])
def test_random_weights_agree_between_stages(tiny_target, family):
    whole, _ = run(stage_of(tiny_target(family), random_weights=True))
    first, stream = run(stage_of(tiny_target(family), range(3), head=False, random_weights=True))
    second, _ = run(stage_of(tiny_target(family), range(3, 6), random_weights=True), stream)
    assert torch.equal(torch.cat([first, second]), whole)
    assert not torch.allclose(whole, unpacked(tiny_target(family))[0])


@pytest.mark.parametrize(
    ("change", "theta"),
    [
        ({"rope_parameters": None, "rope_theta": 123456.0}, 123456.0),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 777.0}}, 777.0),
    ],
)
def test_the_rope_base_is_found_flat_or_nested(tiny_target, tmp_path, change, theta):
    folder = rewrite(tiny_target(), tmp_path / "m", lambda _, config: config.update(change))
    assert target_at(folder).facts.rope_theta == theta


def test_the_rope_base_is_found_by_layer_type_and_in_a_text_config(tiny_target):
    assert target_at(tiny_target("gemma3_text")).facts.rope_theta == 1e6
    assert target_at(tiny_target("qwen3_5")).facts.rope_theta == 1e7


@pytest.mark.parametrize(("family", "least"), [("qwen3_moe", 0.95), ("gpt_oss", 0.95), ("qwen3_5", 0.9)])
def test_fp8_covers_experts_and_recurrent_mixers_as_the_plan_counts_them(tiny_target, family, least):
    stage, facts = (
        stage_of(tiny_target(family), precision="fp8"),
        target_at(tiny_target(family)).facts,
    )
    for index, layer in stage._layers.items():
        casts = [module.cast for module in layer.modules() if hasattr(module, "cast")]
        assert sum(cast.nbytes for cast in casts) == facts.layer_linear_parameters[index]
        assert facts.layer_linear_parameters[index] > least * facts.layer_parameters[index]
        assert all(
            weight.dim() < 3 or weight.itemsize == 1 or "conv" in name for name, weight in layer.named_parameters()
        )
    expected, _ = unpacked(tiny_target(family))
    assert 0.02 < ((run(stage)[0] - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.25


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "precision", "tolerance"),
    [
        *((family, "bf16", 0.08) for family in ("qwen3", "qwen3_moe", "qwen3_5", "gemma2", "gpt_oss")),
        *((family, "fp8", 0.25) for family in ("qwen2", "qwen3_moe", "qwen3_5", "gpt_oss")),
    ],
)
def test_the_compiled_gpu_path_matches_transformers(tiny_target, family, precision, tolerance):
    torch.compiler.reset()
    stage = stage_of(tiny_target(family), device=torch.device("cuda"), backend="inductor", precision=precision)
    expected, _ = unpacked(tiny_target(family))
    # The median, since rounding may send a token to another expert.
    errors = (run(stage)[0].cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < tolerance


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_wide_heads_take_the_causal_kernel_and_match_transformers(tmp_path, family):
    torch.compiler.reset()
    folder, device = tiny.save_target(tmp_path, family, head_dim=128), torch.device("cuda")
    stage = stage_of(folder, device=device, backend="inductor", precision="bf16")
    expected, _ = unpacked(folder)
    errors = (run(stage)[0].cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < 0.03
    with torch.profiler.profile() as profiler:
        run(stage)
    assert "ds_dflash::attend_causally" in {event.key for event in profiler.key_averages()}
