"""Choosing draft lengths for the batch sizes of one serving command."""

import itertools
import math
import random

import pytest

from ds_dflash.exports.advice import BATCH_SIZES, WORTHWHILE_SPEEDUP, Advice, advise, draft_lengths


def random_server(rng):
    """Speed-ups where a round is bound by memory up to some number of tokens, and then by compute."""
    chance, knee, drafter = rng.uniform(0.1, 0.9), rng.choice([4, 64, 256]), rng.uniform(0.02, 0.3)

    def speedup(proposed, verified, size):
        seconds = math.hypot(knee, size * (verified + 1)) + drafter * math.hypot(knee, size * (proposed + 1))
        return sum(chance**slot for slot in range(verified + 1)) * math.hypot(knee, size) / seconds

    return speedup


@pytest.mark.parametrize(
    ("most", "lengths"), [(1, [1]), (3, [1, 3]), (4, [1, 4]), (11, [1, 3, 7, 11]), (16, [1, 3, 7, 16])]
)
def test_the_lengths_to_try_end_with_the_drafters_own(most, lengths):
    assert draft_lengths(most) == lengths


def test_the_advice_always_pays_and_is_near_the_best_command():
    rng, lengths, kinds = random.Random(0), draft_lengths(15), set()
    for _ in range(300):
        speedup = random_server(rng)
        advice = advise(speedup, lengths, BATCH_SIZES)
        gains = [speedup(advice.proposed_tokens, k, size) for size, k in advice.draft_tokens.items() if k]
        assert all(gain >= WORTHWHILE_SPEEDUP for gain in gains)
        assert advice.pays == any(
            speedup(k, k, n) >= WORTHWHILE_SPEEDUP for k, n in itertools.product(lengths, BATCH_SIZES)
        )
        best = max(
            math.prod(max(1, *(speedup(block, k, size) for k in lengths if k <= block)) for size in BATCH_SIZES)
            for block in lengths
        )
        assert (math.prod(gains) / best) ** (1 / len(BATCH_SIZES)) > 0.96
        kinds.add(len(set(advice.draft_tokens.values())))
    assert kinds >= {1, 2, 3}


@pytest.mark.parametrize(
    ("draft_tokens", "ranges"),
    [
        ({32: 7}, []),
        ({1: 7, 8: 7, 32: 3, 128: 0}, [(1, 8, 7), (9, 32, 3), (33, 129, 0)]),
        ({4: 7, 16: 7}, [(1, 16, 7), (17, 17, 0)]),
        ({1: 0, 8: 7}, [(1, 1, 0), (2, 8, 7), (9, 9, 0)]),
    ],
)
def test_ranges_cover_what_was_measured_and_turn_the_drafter_off_above(draft_tokens, ranges):
    assert Advice(7, draft_tokens).ranges() == ranges


@pytest.mark.parametrize(("whole", "shortest", "chosen"), [(1.33, 0.9, 7), (1.0, 1.2, 1), (1.0, 0.9, 0)])
def test_another_length_is_advised_where_the_winner_does_not_pay_in_the_shared_block(whole, shortest, chosen):
    at_16 = {(1, 1): 1.25, (3, 3): 1.46, (7, 7): whole, (7, 3): 1.0, (7, 1): shortest}

    def speedup(proposed, verified, size):
        return at_16[proposed, verified] if size == 16 else verified

    assert advise(speedup, [1, 3, 7], [1, 16]) == Advice(7, {1: 7, 16: chosen})
