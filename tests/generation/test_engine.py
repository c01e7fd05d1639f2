import random
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ds_dflash.config.models import TargetConfig
from ds_dflash.errors import UserError
from ds_dflash.generation.engine import Engine
from ds_dflash.generation.sampling import Sampling
from ds_dflash.generation.slot_model import SlotModel
from ds_dflash.target.causal_lm import load_whole
from tests import tiny

# One prompt is shorter than a convolution's kernel, and one response crosses from one buffer width to the next.
LENGTHS, LIMITS = [1, 19, 2, 120, 7, 11, 30], [12, 3, 20, 18, 1, 14, 10]
PROMPTS = [random.Random(length).choices(range(256), k=length) for length in LENGTHS]


def load(folder, device="cpu", dtype=torch.float32):
    return load_whole(TargetConfig(model=str(folder)), torch.device(device), dtype)


def alone(model, prompt, limit, stop_ids=None):
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=limit, do_sample=False, eos_token_id=stop_ids
    )
    return output[0, len(prompt) :].tolist()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_greedy_equals_each_prompt_alone(tiny_target, family, device):
    model = load(tiny_target(family), device)
    if device == "cuda" and family in ("qwen3_moe", "gpt_oss"):
        # Outside bf16, the default experts kernel reads its group sizes on the host, which no graph can do.
        model.set_experts_implementation("batched_mm")
    responses = Engine(model, batch_size=3, context_tokens=200).generate(PROMPTS, LIMITS)
    assert responses == [alone(model, prompt, limit) for prompt, limit in zip(PROMPTS, LIMITS, strict=True)]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logits_equal_a_plain_forward_pass(tiny_target, family):
    """Greedy tokens alone can hide a small error, such as a window that is one too wide."""
    model = load(tiny_target(family))
    slots = SlotModel(model, slots=2, context_tokens=64, cuda_graphs=False)
    slots.prefill([0, 1], [PROMPTS[6], PROMPTS[6]])
    prompts = [PROMPTS[2], PROMPTS[1]]
    first = slots.prefill([1, 0], prompts)
    second = slots.decode(torch.tensor([5, 5]), torch.tensor([19, 2]), 20).flip(0)
    expected = torch.stack([model(torch.tensor([[*prompt, 5]])).logits[0, -2:] for prompt in prompts])
    torch.testing.assert_close(torch.stack([first, second], 1), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_graphs_change_nothing_in_bf16(tiny_target, family):
    model = load(tiny_target(family), "cuda", torch.bfloat16)
    settings = {"batch_size": 3, "context_tokens": 200, "sampling": Sampling(0.7, 0.9, 20)}
    replayed, launched = (Engine(model, cuda_graphs=graphs, **settings) for graphs in (True, False))
    assert replayed.generate(PROMPTS, LIMITS) == launched.generate(PROMPTS, LIMITS)


class Recording(TorchDispatchMode):
    """Does on a CPU what a CUDA graph does: notes the kernels and their tensors, and later runs just those."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        name = kernel.overloadpacket.__name__
        assert name not in ("_local_scalar_dense", "nonzero", "lift_fresh", "is_nonzero", "item"), (
            f"{name} needs the host"
        )
        result = kernel(*args, **(kwargs or {}))
        self.calls.append((kernel, args, kwargs or {}, result))
        return result

    def replay(self):
        for kernel, args, kwargs, result in self.calls:
            again = kernel(*args, **kwargs)
            for old, new in zip(*map(torch.utils._pytree.tree_leaves, (result, again)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_decode_step_can_be_replayed(tiny_target, family):
    model = load(tiny_target(family))
    settings = {"batch_size": 3, "context_tokens": 64}
    expected = Engine(model, **settings).generate(PROMPTS[:3] * 2, 10)
    engine, recording = Engine(model, **settings), Recording()
    with recording:
        logits = engine._model._step(64)
    engine._model._graphs[64], engine._model._use_graphs = (recording, logits), True
    assert engine.generate(PROMPTS[:3] * 2, 10) == expected


def test_responses_end_at_a_stop_token_or_a_full_context(tiny_target):
    model = load(tiny_target())
    stop = alone(model, PROMPTS[1], 5)[-1]
    responses = Engine(model, batch_size=2, context_tokens=33, stop_ids=[stop]).generate([PROMPTS[1], PROMPTS[6]], 12)
    assert responses == [alone(model, PROMPTS[1], 12, stop), alone(model, PROMPTS[6], 3, stop)]
    assert responses[0][-1] == stop


def test_free_slots_are_refilled_while_a_long_response_runs(tiny_target):
    engine = Engine(load(tiny_target()), batch_size=2, context_tokens=64)
    for key, limit in enumerate([40, 4, 4, 4]):
        engine.submit(key, PROMPTS[4], limit)
    assert [key for _ in range(5) for key in engine.advance()] == [1, 2, 3, 0]


def test_samples_follow_the_seed_and_not_the_batch(tiny_target):
    model = load(tiny_target())
    narrow, wide = (Engine(model, batch_size=size, context_tokens=64, sampling=Sampling(1.0)) for size in (1, 3))
    prompts = [PROMPTS[4]] * 3
    responses = narrow.generate(prompts, 10, seed=1)
    assert responses == wide.generate(prompts, 10, seed=1) != wide.generate(prompts, 10, seed=2)
    assert len(set(map(tuple, responses))) == 3


@pytest.mark.parametrize("sampling", [Sampling(0.7), Sampling(1.3, 0.8), Sampling(1.0, 1.0, 4), Sampling(2.0, 0.7, 6)])
def test_samples_have_the_distribution_of_transformers(sampling):
    torch.manual_seed(0)
    logits, draws = torch.randn(1, 12), 20_000
    warped = TemperatureLogitsWarper(sampling.temperature)(None, logits.double())
    warped = TopPLogitsWarper(sampling.top_p)(None, TopKLogitsWarper(sampling.top_k or 12)(None, warped))
    expected = {token: share * draws for token, share in enumerate(warped.softmax(-1)[0].tolist()) if share}
    seen = Counter(sampling.choose(logits.expand(draws, -1), torch.rand(draws, dtype=torch.float64)).tolist())
    assert seen.keys() == expected.keys()
    assert chisquare([seen[token] for token in expected], list(expected.values())).pvalue > 0.001


def test_a_broken_target_is_not_taken_for_token_zero(tiny_target):
    model = load(tiny_target())
    model.model.norm.weight[0] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        Engine(model, batch_size=1, context_tokens=16, sampling=Sampling(1.0, 0.9)).generate([[1]], 2)
