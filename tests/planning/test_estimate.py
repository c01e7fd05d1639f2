"""``plan --gpu`` against the measurements in benchmarks/README.md.

Its constants were fitted to these figures, so this shows that one formula meets them all, not that it predicts others.
"""

from dataclasses import replace

import numpy as np
import pytest

from ds_dflash.config.arguments import GivenSizes
from ds_dflash.planning.corpus import Corpus
from ds_dflash.planning.cost_model import TargetCost, estimate_costs
from ds_dflash.planning.data_stats import expected_stats
from ds_dflash.planning.drafting_cost import DraftingCost
from ds_dflash.planning.gpus import GPUS
from ds_dflash.planning.memory import DecodingMemory
from ds_dflash.planning.plan import estimated_plan
from ds_dflash.planning.throughput import DecodingSpeed, predict
from ds_dflash.training.resolved import Resolver
from tests.planning.shapes import target_named

PAIRS = Corpus(1000, prompt_tokens=0, response_tokens=2048, max_response_tokens=2048)
CHATS = Corpus(10**6, prompt_tokens=144, response_tokens=735, max_response_tokens=2048)
FP8, EVERY_SLOT, DFLASH2 = "target.precision=fp8", "loss.slot_sampling=false", "drafter.variant=dflash2"
H100 = GPUS["h100"]


def costs_of(config, gpu):
    target = target_named(config.target.model)
    stats = expected_stats(config.data, [PAIRS])
    resolved = Resolver(config, target).resolve(stats.rows, drafters=1)
    return estimate_costs(resolved, TargetCost(config, target, gpu), stats.sample_layouts, 1, gpu)


def speed_of(config, max_batch):
    return TargetCost(config, target_named(config.target.model), H100).decoding_speed(CHATS, max_batch)


@pytest.mark.parametrize(
    ("shape", "settings", "tokens_per_s", "at_once", "tolerance"),
    [
        ("qwen3-8b", [], 15_119, 512, 0.1),
        ("qwen3.6-27b", [], 3_051, 127, 0.15),
        ("qwen3-30b-a3b", [], 7_100, 284, 0.25),
    ],
)
def test_writing_responses(configured, shape, settings, tokens_per_s, at_once, tolerance):
    speed = speed_of(configured(shape, *settings, "generate.batch_size=512"), CHATS.conversations)
    assert speed.at_once == pytest.approx(at_once, rel=0.1)
    assert speed.tokens_per_s == pytest.approx(tokens_per_s, rel=tolerance)


@pytest.mark.parametrize(
    ("shape", "is_long", "drafts", "tokens_per_s"),
    [
        ("qwen3-8b", False, False, 28_157),
        ("qwen3-8b", True, False, 9_569),
        ("qwen3-8b", True, True, 13_374),
        ("smollm-1.7b", False, False, 37_834),
    ],
)
def test_writing_responses_with_an_fp8_cache_on_an_h200(configured, shape, is_long, drafts, tokens_per_s):
    config = configured(shape, FP8)
    target, gpu = target_named(config.target.model), GPUS["h200"]
    corpus = replace(CHATS, response_tokens=7150, max_response_tokens=16000) if is_long else CHATS
    speed = TargetCost(config, target, gpu).decoding_speed(corpus, corpus.conversations)
    if drafts:
        drafter = Resolver(config, target).resolve(rows=1, drafters=1, auto_window=1024).shape
        # With this for drafts of 7, the model accepts 2.8 tokens of three.
        speed = DraftingCost(config, target, drafter, gpu).decoding_speed(corpus, corpus.conversations, 3.6)
    assert speed.tokens_per_s == pytest.approx(tokens_per_s, rel=0.15)


@pytest.mark.parametrize(("shape", "tokens_per_s"), [("qwen3-8b", 160), ("smollm", 890)])
def test_one_sequence(configured, shape, tokens_per_s):
    assert 1 / speed_of(configured(shape), 1).lone_step == pytest.approx(tokens_per_s, rel=0.1)


@pytest.mark.parametrize(
    ("shape", "bf16_ms", "fp8_ms"),
    [("qwen3-8b", 184.0, 122.9), ("qwen3.6-27b", 715.5, 445.7), ("qwen3-30b-a3b", 143.0, 163.0)],
)
def test_the_targets_two_rows(configured, shape, bf16_ms, fp8_ms):
    for settings, ms in (([], bf16_ms), ([FP8], fp8_ms)):
        assert 2000 * costs_of(configured(shape, *settings), H100).target_row == pytest.approx(ms, rel=0.1)


def conversation_ms(config):
    """32,768 tokens in passes of a row, through the layers that the default drafter reads."""
    cost = TargetCost(config, target_named(config.target.model), GPUS["h200"])
    depths = np.arange(2048, 32768, 4096)[:, None]
    return 1000 * sum(cost.prefill(range(34), 4096, depth, 0, has_past=True) for depth in depths)


def test_data_that_is_supervised_from_its_first_token_has_a_decoding_speed(configured):
    config = configured("qwen3-8b")
    cost = TargetCost(config, target_named(config.target.model), H100)
    with_prompt = cost.decoding_speed(replace(PAIRS, prompt_tokens=1), 64)
    assert cost.decoding_speed(PAIRS, 64).tokens_per_s == pytest.approx(with_prompt.tokens_per_s, rel=0.01)


def test_a_long_conversation(configured):
    assert conversation_ms(configured("qwen3-8b")) == pytest.approx(1252, rel=0.05)


def test_attention_that_cudnn_cannot_run_is_dearer_at_depth(configured):
    assert conversation_ms(configured("capped")) > 1.5 * conversation_ms(configured("qwen3-8b"))


def test_cudnns_rate_is_hoppers_alone(configured):
    config = configured("qwen3-8b")
    cost = TargetCost(config, target_named(config.target.model), GPUS["a100"])
    deep = (range(36), 4096, np.array([8000]), 0)
    assert cost.prefill(*deep, has_past=True) == cost.prefill(*deep)


def test_an_fp8_cache_has_a_byte_for_each_value(configured):
    def per_token(*settings):
        config = configured("qwen3-8b", *settings)
        return DecodingMemory.of(config, target_named(config.target.model)).per_token

    assert per_token(FP8) == per_token("generate.fp8_cache=always") == 36 * 8 * 2 * 128
    assert per_token(FP8, "generate.fp8_cache=false") == per_token() == 36 * 8 * 2 * 128 * 2


@pytest.mark.parametrize(
    ("shape", "gpu", "settings", "ms"),
    [
        ("qwen3-8b", GPUS["h200"], [EVERY_SLOT], 113.6),
        ("qwen3-8b", GPUS["h200"], [EVERY_SLOT, "train.precision=fp8"], 71.9),
        ("qwen3-8b", GPUS["h200"], [EVERY_SLOT, DFLASH2], 127.4),
        ("qwen3-8b", GPUS["h200"], [EVERY_SLOT, DFLASH2, "train.precision=fp8"], 83.3),
        # These were timed with flex_attention.
        ("qwen3-8b", replace(H100, hopper=False), [], 99.2),
        ("qwen3-8b", replace(H100, hopper=False), [DFLASH2], 120.2),
        ("qwen3-8b", replace(H100, hopper=False), ["drafter.variant=dspark"], 103.4),
        ("qwen3.6-27b", replace(H100, hopper=False), [], 159.1),
    ],
)
def test_the_drafters_row(configured, shape, gpu, settings, ms):
    assert 1000 * costs_of(configured(shape, *settings), gpu).drafter_row == pytest.approx(ms, rel=0.1)


def test_whole_steps(configured):
    costs = costs_of(configured("qwen3-8b"), replace(H100, hopper=False))
    assert 4096 * predict(costs, 0, 1, 1, 8).rows_per_s == pytest.approx(20_600, rel=0.1)


def test_a_small_model_is_bound_by_the_host(configured):
    race = ["recipe=tuned", "data.row_tokens=8192", "drafter={num_layers: 3, block_size: 8, variant: dflash2}"]
    config = configured("smollm", *race, "generate.max_new_tokens=256", "generate.batch_size=512")
    plan = estimated_plan(config, 1, H100, given=GivenSizes(7473, 90, 171))
    assert 1 / plan["layout"]["rows_per_s"] == pytest.approx(70 / 767, rel=0.15)
    assert 3600 * next(each["hours"] for each in plan["phases"] if each["name"] == "responses") == pytest.approx(
        21, rel=0.3
    )


def test_the_last_batch_drains_for_as_long_as_its_longest_response():
    speed = DecodingSpeed(tokens_per_s=1000, at_once=100, lone_step=0.02)
    assert speed.seconds(1, [50]) == pytest.approx(50 * (0.02 + 0.0008))
    assert speed.seconds(100, [50]) == pytest.approx(5)
    assert speed.seconds(100, [10, 90]) == pytest.approx(5 + 40 * 0.02)
    assert speed.seconds(10**6, [10, 90]) == pytest.approx(50_000 + 40 * 0.02)


def test_lilicorrs_head_costs_time_by_its_candidates(configured):
    def row_seconds(top_k):
        config = configured("qwen3-8b", "drafter.variant=lilicorr", f"drafter.lilicorr_candidate_topk={top_k}")
        return costs_of(config, H100).drafter_row

    assert row_seconds(16) - row_seconds(8) > 1.9 * (row_seconds(8) - row_seconds(4)) > 0
