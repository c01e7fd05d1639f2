"""The engine writes what the target would for each prompt alone, however it batches, shares and preempts."""

import copy
import functools
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from ds_dflash.config.models import TargetConfig
from ds_dflash.decoding import cache_sizing, draft_length, engine, scheduler
from ds_dflash.decoding.draft_length import DraftLengthPicker
from ds_dflash.decoding.engine import Engine
from ds_dflash.decoding.model_runner import RoundShape
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.errors import UserError
from ds_dflash.target.model import Target
from ds_dflash.torch_private import compile_counts
from tests import tiny
from tests.saved_drafters import PROMPT, VARIANTS, make_drafter, propose
from tests.scripted import alone, script_drafts

pytestmark = pytest.mark.slow
# One prompt is shorter than a convolution's kernel, and most responses cross from one page to the next.
LENGTHS, LIMITS = [1, 19, 2, 70, 7, 32, 30], [12, 3, 20, 18, 1, 24, 10]
PROMPTS = [random.Random(length).choices(range(256), k=length) for length in LENGTHS]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
MIXERS = {key: value for key, value in tiny.HYBRID.items() if key != "rope_parameters"}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 16, "v_head_dim": 12}
OTHER_FAMILIES = {
    "gpt2": {"num_key_value_heads": 4, "head_dim": 8},
    "mistral": {"sliding_window": 8},
    "stablelm": {"head_dim": 8},
    "deepseek_v3": LATENT | {"num_key_value_heads": 4, "first_k_dense_replace": 6},
    "qwen3_next": MIXERS | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
}


@pytest.fixture(scope="module")
def case(target_model):
    """A family's target on a device, and its own responses to the prompts."""

    @functools.cache
    def make(family="qwen3", device="cpu"):
        if family in tiny.FAMILIES:
            model = copy.deepcopy(target_model(family))
        else:
            torch.manual_seed(0)
            config = AutoConfig.for_model(family, **tiny.SIZES | OTHER_FAMILIES[family])
            model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
        expected = [alone(model, prompt, limit) for prompt, limit in zip(PROMPTS, LIMITS, strict=True)]
        return model.to(device), expected

    return make


@pytest.fixture
def cramped(monkeypatch):
    """Prompts are cut across passes, pages run out, and a CPU too runs several rounds at once."""
    monkeypatch.setattr(engine, "PREFILL_TOKENS", 24)
    monkeypatch.setattr(scheduler, "HEADROOM_PAGES", 0)
    monkeypatch.setitem(engine.ROUNDS_AT_ONCE, "cpu", engine.ROUNDS_AT_ONCE["cuda"])
    return {"context_tokens": 88, "cache_tokens": 1, "backend": "none"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", [*tiny.FAMILIES, *OTHER_FAMILIES])
def test_greedy_equals_each_prompt_alone(case, family, device):
    model, expected = case(family, device)
    decoder = Engine(model, batch_size=3, context_tokens=200, backend="none")
    assert decoder.generate(PROMPTS, LIMITS) == expected
    assert len(decoder.notes) == (device == "cuda" and family in ("qwen3_moe", "gpt_oss", "qwen3_next", "gpt2"))
    assert alone(model, PROMPTS[1], LIMITS[1]) == expected[1], "the caller's model must be unchanged"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("drafts", [False, True], ids=["plain", "speculative"])
@pytest.mark.parametrize("family", [*tiny.FAMILIES, "qwen3_next"])
def test_it_still_does_with_a_drafter_and_in_too_small_a_cache(case, cramped, monkeypatch, family, drafts, device):
    model, expected = case(family, device)
    script_drafts(monkeypatch, PROMPTS, expected, device)
    decoder = Engine(model, batch_size=8, drafter=make_drafter().to(device) if drafts else None, **cramped)
    # The short prompts go first, so that many start together and then outgrow the cache.
    order = [0, 2, 2, 2, 4, 1, 6, 5, 3]
    prompts, limits, expected = ([each[index] for index in order] for each in (PROMPTS, LIMITS, expected))
    assert decoder.generate(prompts, limits) == expected
    assert decoder.counts.preemptions > 0
    assert (decoder.counts.produced > 2 * decoder.counts.rounds) == drafts


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logits_equal_a_plain_forward_pass_after_rejected_drafts(case, monkeypatch, family):
    """Greedy tokens alone can hide a small error, such as a window that is one too wide."""
    (model, expected), found, verify = case(family), [], Sampling.verify
    monkeypatch.setattr(Sampling, "verify", lambda *args: (found.append(args[3][0, 0]), verify(*args))[1])
    rounds = script_drafts(monkeypatch, PROMPTS, expected)
    Engine(model, context_tokens=64, drafter=make_drafter()).generate([PROMPTS[2]], LIMITS[2])
    whole = model(torch.tensor([PROMPTS[2] + expected[2]])).logits[0]
    places = torch.cat([lengths for lengths, _ in rounds[1:]])
    assert places[:5].tolist() == [2, 6, 9, 11, 12]
    torch.testing.assert_close(torch.stack(found[1:]), whole[places], atol=3e-4, rtol=1e-4)


@pytest.mark.parametrize("tokens", [2, None])
@pytest.mark.parametrize("variant", VARIANTS)
def test_drafts_in_a_batch_equal_drafts_from_scratch_with_a_block_of_that_size(case, monkeypatch, variant, tokens):
    (model, expected), shape = (
        case(),
        {"sliding_window": 6, "sliding_layers": (0,), "block_size": 4 - (variant == "dspark")},
    )
    drafter = make_drafter(variant, **shape)
    cut = make_drafter(variant, **shape | {"block_size": shape["block_size"] - (tokens is not None)})
    rounds = script_drafts(monkeypatch, PROMPTS, expected)
    Engine(model, context_tokens=99, drafter=drafter, draft_tokens=tokens).generate([PROMPTS[3], PROMPTS[5]], 18)
    monkeypatch.undo()
    assert len(rounds[3][0]) == 2
    for lengths, scores in rounds[1:]:
        for length, own in zip(lengths.tolist(), scores, strict=True):
            text = PROMPTS[3] + expected[3] if length >= 70 else PROMPTS[5] + expected[5]
            states = model(torch.tensor([text[:length]]), output_hidden_states=True).hidden_states
            fresh = propose(cut, model, torch.cat([states[2], states[4]]), text[length])[1]
            torch.testing.assert_close(own, fresh, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "variant"), [("gemma2", "dflash2"), ("qwen3_5", "dspark")])
def test_compiled_layers_share_their_graphs_and_change_nothing(case, family, variant, device):
    model, expected = case(family, device)
    torch.compiler.reset()
    backend, before = "inductor" if device == "cuda" else "aot_eager", compile_counts()["graphs"]
    drafter = make_drafter(variant).to(device)
    decoder = Engine(model, batch_size=3, context_tokens=200, drafter=drafter, backend=backend)
    assert decoder.generate(PROMPTS, LIMITS) == expected
    # Two kinds of target layer and two parts of the drafter, for many tokens and for the fewest.
    assert 4 <= compile_counts()["graphs"] - before <= 9
    assert alone(model, PROMPTS[1], LIMITS[1]) == expected[1], "fused weights must still serve their owner"


@pytest.mark.parametrize("device", DEVICES)
def test_drafts_of_another_length_need_no_compiling_and_are_those_of_eager_code(case, device):
    model, _ = case("gemma2", device)
    torch.compiler.reset()
    drafter = make_drafter("dflash2").to(device)

    def drafts(backend, tokens):
        decoder = Engine(model, batch_size=3, context_tokens=200, drafter=drafter, draft_tokens=tokens, backend=backend)
        for key, prompt in enumerate(PROMPTS[:3]):
            decoder.submit(key, prompt, 4)
        return {request.key: [each.draft for each in request.rounds] for request in decoder.drain()}

    backend = "inductor" if device == "cuda" else "aot_eager"
    drafts(backend, 1)
    before = compile_counts()["graphs"]
    for tokens in (2, 3):
        assert drafts(backend, tokens) == drafts("none", tokens)
    assert compile_counts()["graphs"] == before


@pytest.mark.parametrize("drafts", [False, True], ids=["plain", "speculative"])
def test_a_shared_start_and_earlier_turns_are_not_computed_twice(case, drafts):
    (model, _), system = case(), PROMPTS[3][:64]
    decoder = Engine(model, context_tokens=200, drafter=make_drafter() if drafts else None)
    prompts = [system + PROMPTS[4], system + PROMPTS[2], system]
    responses = decoder.generate(prompts, 30)
    assert responses == [alone(model, prompt, 30) for prompt in prompts]
    # A prompt's last token is always read, and so is the rest of its page.
    assert decoder.counts.prefilled == 71 + 2 + 16
    chat, fresh = prompts[0] + responses[0] + PROMPTS[2], Engine(model, context_tokens=200, drafter=make_drafter())
    for each in (decoder, fresh):
        each.submit(0, chat, 9)
    (again,), (first,) = decoder.drain(), fresh.drain()
    assert again.tokens == alone(model, chat, 9)
    assert decoder.counts.prefilled == 89 + len(chat) - 96
    assert again.rounds == (first.rounds if drafts else [])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("variant", [None, "dspark"])
def test_a_sampled_response_follows_its_seed_and_not_its_neighbours(case, cramped, variant, seed):
    (model, _), rng = case(), random.Random(seed)
    prompts = [PROMPTS[3][: rng.randrange(40)] + rng.choice(PROMPTS[:3]) for _ in range(6)] + [PROMPTS[4]] * 2
    options = {"sampling": Sampling(1.0, 0.95), "drafter": variant and make_drafter(variant), "stop_ids": range(8)}
    crowded = Engine(model, batch_size=rng.randint(2, 6), **options, **cramped).generate(prompts, 20, seed)
    single = Engine(model, batch_size=1, context_tokens=88, **options)
    assert crowded == single.generate(prompts, 20, seed)
    assert crowded[:1] != single.generate(prompts[:1], 20, seed + 1)
    assert crowded[-1] != crowded[-2]


@pytest.mark.gpu
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_graphs_change_nothing_in_bf16(case, family):
    model, drafter = copy.deepcopy(case(family, "cuda")[0]).bfloat16(), make_drafter("dflash2").cuda().bfloat16()
    settings = {"batch_size": 2, "context_tokens": 200, "sampling": Sampling(0.7, 0.9, 20), "backend": "none"}
    replayed, launched = (Engine(model, cuda_graphs=graphs, drafter=drafter, **settings) for graphs in (True, False))
    assert replayed.generate(PROMPTS, LIMITS) == launched.generate(PROMPTS, LIMITS)
    assert replayed.notes == []


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "qwen3_5"])
def test_experts_and_recurrent_mixers_decode_in_fp8(tiny_target, family, device):
    torch.compiler.reset()
    model = Target(TargetConfig(model=str(tiny_target(family)))).load(torch.device(device), "fp8")
    backend = "inductor" if device == "cuda" else "none"
    decoder = Engine(model, batch_size=2, context_tokens=64, backend=backend, fp8_cache=True)
    prompts = [random.Random(seed).choices(range(256), k=9) for seed in range(3)]
    both = torch.cat([torch.tensor(prompts), torch.tensor(decoder.generate(prompts, 8))], 1).to(device)
    # Rounding reorders near ties.
    assert (model(both).logits[:, 8:-1].topk(5).indices == both[:, 9:, None]).any(-1).float().mean() > 0.8
    assert decoder.notes == []


class NoHostReads(TorchDispatchMode):
    """Refuses on a CPU what a CUDA graph cannot hold. It does not see inside our operators, which have GPU kernels."""

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        assert kernel.overloadpacket.__name__ not in ("_local_scalar_dense", "nonzero", "lift_fresh", "is_nonzero")
        return kernel(*args, **(kwargs or {}))


@pytest.mark.parametrize(("family", "variant"), [("gemma2", "dflash"), ("llama", "dflash2"), ("qwen3", "dspark")])
def test_a_round_reads_nothing_on_the_host(case, monkeypatch, family, variant):
    monkeypatch.setattr("ds_dflash.decoding.sampling.top_p_threshold", lambda values, _: values[:, :1])
    decoder = Engine(case(family)[0], context_tokens=64, sampling=Sampling(1, 0.9, 9), drafter=make_drafter(variant))
    with NoHostReads():
        decoder._runner.warm_up(RoundShape(2, decoder._draft_tokens))
    assert (decoder._runner._state[1, :2] > 0).all()


def test_responses_end_at_a_stop_token_or_a_full_context(case):
    model, _ = case()
    stop = alone(model, PROMPTS[1], 5)[-1]
    responses = Engine(model, batch_size=2, context_tokens=33, stop_ids=[stop]).generate([PROMPTS[1], PROMPTS[6]], 12)
    assert responses == [alone(model, PROMPTS[1], 12, stop), alone(model, PROMPTS[6], 3, stop)]
    assert responses[0][-1] == stop


def test_new_responses_start_while_a_long_one_runs_and_a_follow_up_goes_first(case):
    decoder = Engine(case()[0], batch_size=2, context_tokens=64)
    for key, limit in enumerate([40, 4, 4, 4]):
        decoder.submit(key, PROMPTS[4], limit)
    assert decoder.advance() == {}
    decoder.submit(4, PROMPT, 2, first=True)
    assert [request.key for request in decoder.drain()] == [1, 4, 2, 3, 0]


@pytest.mark.parametrize("times_rounds", [False, True])
def test_a_prefill_is_launched_behind_rounds_in_flight_unless_those_are_timed(case, monkeypatch, times_rounds):
    model, expected = case()
    decoder = Engine(model, batch_size=3, context_tokens=200, times_rounds=times_rounds)
    prefill, behind_rounds = decoder._runner.prefill, []

    def watched(inputs):
        behind_rounds.append(decoder._in_flight is not None)
        return prefill(inputs)

    monkeypatch.setattr(decoder._runner, "prefill", watched)
    assert decoder.generate(PROMPTS, LIMITS) == expected
    assert set(behind_rounds[1:]) == {not times_rounds}


def test_the_cache_takes_what_is_free_and_says_if_one_context_does_not_fit(case, monkeypatch):
    model, expected = case("qwen3_5")
    monkeypatch.setattr(cache_sizing, "_profile_free_bytes", lambda *_: 400_000)
    decoder = Engine(model, context_tokens=100)
    cache = decoder._runner.cache
    assert 1 < decoder.batch_size < 16
    assert 200_000 < cache.pages * cache.page_bytes + cache.slots * cache.slot_bytes <= 400_000
    assert decoder.generate(PROMPTS, LIMITS) == expected
    with pytest.raises(UserError, match="one sequence of"):
        Engine(model, context_tokens=1000)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_a_long_context_takes_no_more_of_a_hosts_memory_than_one_sequence(case, family):
    model, expected = case(family)
    decoder = Engine(model, context_tokens=131072)
    assert (decoder.batch_size, decoder.max_sequence_tokens) == (16, 131072)
    assert decoder.cache_tokens < 131072 + 100
    assert decoder.generate(PROMPTS, LIMITS) == expected


@pytest.mark.parametrize(("family", "drafts"), [("qwen3", False), ("qwen3", True), ("qwen3_5", False)])
def test_a_cache_smaller_than_the_context_serves_what_it_holds(case, cramped, monkeypatch, family, drafts):
    model, expected = case(family)
    monkeypatch.setattr(cache_sizing, "MIN_SEQUENCE_TOKENS", 16)

    def free_bytes(runner, *_):
        return 9 * runner.cache.page_bytes + 3 * runner.cache.slot_bytes

    monkeypatch.setattr(cache_sizing, "_profile_free_bytes", free_bytes)
    decoder = Engine(model, context_tokens=131072, drafter=make_drafter() if drafts else None)
    room = decoder.max_sequence_tokens - len(PROMPTS[3])
    assert 18 <= room < 200
    assert decoder.generate(PROMPTS, LIMITS) == expected
    assert decoder.generate([PROMPTS[3]] * 2, room) == [alone(model, PROMPTS[3], room)] * 2
    with pytest.raises(cache_sizing.NoRoomForCache, match="has room for"):
        decoder.submit(0, [1] * decoder.max_sequence_tokens, 1)
    with pytest.raises(cache_sizing.NoRoomForCache, match="has room for"):
        decoder.generate([PROMPTS[3]], 1000)


def test_a_model_with_attention_of_its_own_is_refused():
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("bloom", vocab_size=32, n_layer=1))
    with pytest.raises(UserError, match="attention interface"):
        Engine(model, context_tokens=16)


@pytest.mark.parametrize("drafts", [False, True], ids=["plain", "speculative"])
def test_a_broken_target_is_not_taken_for_token_zero(case, drafts):
    model = copy.deepcopy(case()[0])
    decoder = Engine(model, context_tokens=16, sampling=Sampling(1.0, 0.9), drafter=make_drafter() if drafts else None)
    decoder.submit(0, [1], 9)
    decoder.advance()
    model.model.norm.weight[0] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        list(decoder.drain())


def pick_at_random(monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(draft_length, "_LENGTHS", (1, 3))
    monkeypatch.setattr(DraftLengthPicker, "pick", lambda *_: (rng.choice([0, 1, 3]), rng.random() < 0.3))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "sampling"),
    [("qwen3", Sampling()), ("qwen3_5", Sampling(1.0, 0.95)), ("gemma2", Sampling(0.7, 0.9, 20))],
    ids=["greedy", "top-p", "top-k"],
)
def test_an_adaptive_drafter_changes_no_response_whatever_lengths_are_picked(
    case, cramped, monkeypatch, family, sampling, device
):
    model, greedy = case(family, device)
    expected = Engine(model, sampling=sampling, context_tokens=88, backend="none").generate(PROMPTS, LIMITS)
    assert (expected == greedy) == (sampling.temperature == 0)
    script_drafts(monkeypatch, PROMPTS, expected, device)
    pick_at_random(monkeypatch, 0)
    drafter = make_drafter("dflash2").to(device)
    decoder = Engine(model, batch_size=4, sampling=sampling, drafter=drafter, adaptive=True, **cramped)
    assert decoder.generate(PROMPTS, LIMITS) == expected
    rounds, produced = decoder.counts.rounds_by_length, decoder.counts.produced_by_length
    assert produced[0] == rounds[0] > 0
    assert produced[1] > rounds[1] > 0
    assert produced[3] > rounds[3] > 0


def test_the_drafter_has_the_context_of_rounds_without_a_draft(case, monkeypatch):
    (model, expected), drafter, picks = case(), make_drafter(), iter([0, 0, 0, 3, 0, 0, 0, 0])
    monkeypatch.setattr(DraftLengthPicker, "pick", lambda *_: (next(picks), False))
    rounds = script_drafts(monkeypatch, PROMPTS, expected)
    Engine(model, context_tokens=99, drafter=drafter, adaptive=True).generate([PROMPTS[1]], 6)
    monkeypatch.undo()
    lengths, scores = rounds[-1]
    text = PROMPTS[1] + alone(model, PROMPTS[1], 4)
    assert lengths.tolist() == [len(text) - 1]
    states = model(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
    fresh = propose(drafter, model, torch.cat([states[2], states[4]]), text[-1])[1]
    torch.testing.assert_close(scores[0], fresh, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("value_size", [1e-4, 1, 1e5])
def test_an_fp8_cache_has_a_byte_for_each_value_and_keeps_the_likeliest_tokens(case, value_size, device):
    model = copy.deepcopy(case("llama", device)[0])
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight *= value_size
        layer.self_attn.o_proj.weight /= value_size
    settings = {"context_tokens": 64, "backend": "none", "drafter": make_drafter().to(device), "adaptive": True}
    wide, narrow = (Engine(model, fp8_cache=fp8, **settings) for fp8 in (False, True))
    assert wide._runner.cache.page_bytes == 4 * narrow._runner.cache.page_bytes
    prompts = [random.Random(seed).choices(range(256), k=19) for seed in range(4)]
    both = torch.cat([torch.tensor(prompts), torch.tensor(narrow.generate(prompts, 12))], 1).to(device)
    assert (model(both).logits[:, 18:-1].topk(3).indices == both[:, 19:, None]).any(-1).float().mean() > 0.9


def test_an_fp8_cache_is_refused_for_keys_that_a_bias_dwarfs():
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen2", **tiny.SIZES, rope_parameters={"rope_type": "default", "rope_theta": 1e8})
    model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    Engine(model, context_tokens=64, fp8_cache=True)
    attention = model.model.layers[0].self_attn
    attention.k_proj.weight *= 20
    attention.k_proj.bias.view(-1, attention.head_dim)[:, -1] = 100
    attention.q_proj.bias.view(-1, attention.head_dim)[:, -1] = 50
    with pytest.raises(UserError, match=r"Set generate\.fp8_cache to false"):
        Engine(model, context_tokens=64, fp8_cache=True)
