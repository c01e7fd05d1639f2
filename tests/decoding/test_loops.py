"""What counts as a loop, and that the engine stops one at the same token however it runs."""

import base64
import copy
import json
import random

import pytest

from ds_dflash.decoding import engine, loops
from ds_dflash.decoding.engine import Engine
from ds_dflash.decoding.loops import first_loop
from tests.jobs import REPOSITORY
from tests.saved_drafters import make_drafter
from tests.scripted import script_drafts


def distinct(count, first):
    return list(range(first, first + count))


@pytest.mark.parametrize("lead", [0, 300])
@pytest.mark.parametrize("period", [1, 2, 7, 256, 700, 2048])
def test_a_loop_is_found_soon_and_cut_after_its_first_occurrence(period, lead):
    response = distinct(lead, 5000) + distinct(period, 0) * (8000 // period + 1)
    loop = first_loop(response)
    assert loop.first_end == lead + period
    assert 0 <= loop.found_at - loop.first_end - max(1024, 2 * period) < 256
    assert first_loop(response[: loop.found_at - 1]) is None


def test_a_passage_with_repeats_of_its_own_is_kept_whole():
    passage = [1] + [0] * 600
    assert first_loop(passage * 5).first_end == len(passage)


def test_a_prompt_that_repeats_does_not_count():
    assert first_loop([0] * 5000 + [0] * 1100, start=5000) is None
    assert first_loop([0] * 5000 + [0] * 1280, start=5000) == (5001, 6280)


CODE = (REPOSITORY / "ds_dflash/decoding/engine.py").read_text()
MEANT = {
    "zeros": json.dumps([0] * 300) + CODE,
    "identity matrix": json.dumps([[int(row == column) for column in range(40)] for row in range(40)]),
    "table": "".join(f"| {row} | none | none | none |\n" for row in range(500)),
    "base64": base64.b64encode(random.Random(0).randbytes(3000) + bytes(600)).decode() + CODE,
    "code given twice": CODE[:2000] * 2 + CODE[2000:],
}


@pytest.mark.parametrize("name", MEANT)
def test_repetition_that_is_meant_is_no_loop_even_with_a_token_for_each_byte(name):
    assert first_loop(list(MEANT[name].encode())) is None


@pytest.mark.slow
@pytest.mark.parametrize("drafts", [False, True], ids=["plain", "speculative"])
def test_the_engine_stops_a_loop_at_one_place_and_only_if_asked(target_model, monkeypatch, drafts):
    monkeypatch.setattr(loops, "MIN_REPEATED_TOKENS", 12)
    monkeypatch.setattr(loops, "CHECK_EVERY", 5)
    model = copy.deepcopy(target_model("qwen3"))
    # With each token decided by the one before, a response soon runs in a circle.
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
    prompts = [[7] * (token % 5) + [token] for token in (1, 20, 33, 94)]
    whole = Engine(model, context_tokens=200).generate(prompts, 120)
    expected = [response[: first_loop(response).found_at] for response in whole]
    assert max(map(len, expected)) < min(map(len, whole)) == 120
    script_drafts(monkeypatch, prompts, whole)
    options = {"context_tokens": 200, "drafter": make_drafter() if drafts else None}

    assert Engine(model, batch_size=1, stop_loops=True, **options).generate(prompts, 120) == expected
    monkeypatch.setitem(engine.ROUNDS_AT_ONCE, "cpu", engine.ROUNDS_AT_ONCE["cuda"])
    assert Engine(model, batch_size=3, stop_loops=True, **options).generate(prompts, 120) == expected
