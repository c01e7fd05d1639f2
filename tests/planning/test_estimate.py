"""``plan --gpu`` against the measurements in benchmarks/README.md.

Its constants were fitted to these figures, so this shows that one formula meets them all, not that it predicts others.
"""

import functools
from dataclasses import replace

import pytest
from transformers import AutoConfig

from benchmarks.shapes import _DRAFTERS, TARGETS
from ds_dflash.config.arguments import GivenSizes
from ds_dflash.config.load import validate_config
from ds_dflash.planning.best_split import plan_for
from ds_dflash.planning.estimate import estimate_costs, estimate_pace
from ds_dflash.planning.gpus import GPUS
from ds_dflash.planning.throughput import DecodingPace, predict
from ds_dflash.target.facts import read_facts
from ds_dflash.training.setup import sketch
from ds_dflash.training.stand_in import Corpus, StandIn

SMOLLM = {
    **{"model_type": "llama", "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30},
    **{"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152, "tie_word_embeddings": True},
}
PAIRS = Corpus(1000, prompt_tokens=0, response_tokens=2048, most_response_tokens=2048)
CHATS = Corpus(10**6, prompt_tokens=144, response_tokens=735, most_response_tokens=2048)
FP8, EVERY_SLOT, DFLASH2 = "target.precision=fp8", "loss.slot_sampling=false", "drafter.variant=dflash2"
H100 = GPUS["h100"]


@pytest.fixture(scope="module")
def configured(tmp_path_factory):
    """Gives a run config for a folder that has only the named shape's config.json."""
    root, facts = tmp_path_factory.mktemp("shapes"), functools.cache(read_facts)
    for name, sizes in (TARGETS | {"smollm": SMOLLM}).items():
        AutoConfig.for_model(**sizes, max_position_embeddings=8192).save_pretrained(root / name)

    def config(name, *overrides):
        tree = {"target": {"model": root / name}, "data": {"prompts": "none"}, "drafter": _DRAFTERS.get(name, {})}
        return validate_config(tree | {"output_dir": root / "out", "recipe": "paper"}, overrides)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "ds_dflash.training.setup.read_facts", lambda target: facts(target.model_copy(update={"precision": None}))
        )
        yield config


def setup_of(config, corpus=PAIRS):
    return sketch(config, [0], lambda config, vocab_size: StandIn.of(config, vocab_size, [corpus]))


@pytest.mark.parametrize(
    ("shape", "settings", "tokens_per_s", "at_once", "tolerance"),
    [
        ("qwen3-8b", [], 15_119, 512, 0.1),
        ("qwen3-8b", [FP8], 17_339, 512, 0.1),
        ("qwen3.6-27b", [], 3_051, 127, 0.15),
        ("qwen3-30b-a3b", [], 7_100, 284, 0.25),
    ],
)
def test_writing_responses(configured, shape, settings, tokens_per_s, at_once, tolerance):
    pace = estimate_pace(setup_of(configured(shape, *settings)), H100, CHATS, CHATS.conversations)
    assert pace.at_once == pytest.approx(at_once, rel=0.1)
    assert pace.tokens_per_s == pytest.approx(tokens_per_s, rel=tolerance)


@pytest.mark.parametrize(("shape", "tokens_per_s"), [("qwen3-8b", 160), ("smollm", 890)])
def test_one_sequence(configured, shape, tokens_per_s):
    assert 1 / estimate_pace(setup_of(configured(shape)), H100, CHATS, 1).lone_step == pytest.approx(
        tokens_per_s, rel=0.1
    )


@pytest.mark.parametrize(
    ("shape", "bf16_ms", "fp8_ms"),
    [("qwen3-8b", 184.0, 122.9), ("qwen3.6-27b", 715.5, 445.7), ("qwen3-30b-a3b", 143.0, 163.0)],
)
def test_the_targets_two_rows(configured, shape, bf16_ms, fp8_ms):
    for settings, ms in (([], bf16_ms), ([FP8], fp8_ms)):
        assert 2000 * estimate_costs(setup_of(configured(shape, *settings)), H100).target_row == pytest.approx(
            ms, rel=0.1
        )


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
    assert 1000 * estimate_costs(setup_of(configured(shape, *settings)), gpu).drafter_row == pytest.approx(ms, rel=0.1)


def test_whole_steps(configured):
    costs = estimate_costs(setup_of(configured("qwen3-8b")), replace(H100, hopper=False))
    assert 4096 * predict(costs, 0, 1, 1, 8).rows_per_s == pytest.approx(20_600, rel=0.1)


def test_a_small_model_is_bound_by_the_host(configured):
    race = ["recipe=tuned", "data.row_tokens=8192", "drafter={num_layers: 3, block_size: 8, variant: dflash2}"]
    config = configured("smollm", *race, "generate.max_new_tokens=256")
    plan = plan_for(config, 1, H100, given=GivenSizes(7473, 90, 171))
    assert 1 / plan["layout"]["rows_per_s"] == pytest.approx(70 / 767, rel=0.15)
    assert 3600 * next(each["hours"] for each in plan["phases"] if each["name"] == "responses") == pytest.approx(
        21, rel=0.3
    )


def test_the_last_batch_drains_for_as_long_as_its_longest_response():
    pace = DecodingPace(tokens_per_s=1000, at_once=100, lone_step=0.02)
    assert pace.seconds(1, [50]) == pytest.approx(50 * (0.02 + 0.0008))
    assert pace.seconds(100, [50]) == pytest.approx(5)
    assert pace.seconds(100, [10, 90]) == pytest.approx(5 + 40 * 0.02)
    assert pace.seconds(10**6, [10, 90]) == pytest.approx(50_000 + 40 * 0.02)
