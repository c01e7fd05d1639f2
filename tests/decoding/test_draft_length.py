"""The picker finds the fastest draft length of a simulated GPU, and spends little on finding it."""

import numpy as np
import pytest

from ds_dflash.decoding.draft_length import MAX_ROUND_TOKENS, DraftLengthPicker, Workload, draft_lengths

LENGTHS = [3, 7, 15]


def round_seconds(workload, length):
    """A roofline: the weights or the products, the cache once, and the drafter."""
    products = max(2e-3, workload.sequences * (length + 1) * 15e-6)
    return products * (1.25 if length else 1) + workload.context_tokens * 17e-9


def rate(workload, length, chance):
    return sum(chance**slot for slot in range(length + 1)) / round_seconds(workload, length)


def share_of_best(workloads, chances, seed):
    """How fast the picker's choices write, beside always making the best one."""
    rng = np.random.default_rng(seed)
    picker = DraftLengthPicker(LENGTHS)
    spent = 0
    least = 0
    for workload, chance in zip(workloads, chances, strict=True):
        allowed = [0, *(each for each in LENGTHS if workload.sequences * (each + 1) <= MAX_ROUND_TOKENS)]
        length, is_trial = picker.pick(workload)
        assert length in allowed
        rounds = 1 if is_trial else 4
        accepted = np.minimum(rng.geometric(1 - chance, (workload.sequences, rounds)) - 1, length)
        seconds = round_seconds(workload, length)
        picker.record(workload, length, seconds * rng.uniform(0.98, 1.02), accepted)
        spent += rounds * seconds
        least += rounds * seconds * rate(workload, length, chance) / max(rate(workload, n, chance) for n in allowed)
    return least / spent


@pytest.mark.parametrize("chance", [0.01, 0.5, 0.75, 0.95])
@pytest.mark.parametrize(("sequences", "context"), [(1, 500), (32, 5000), (300, 5000), (512, 300), (1024, 5000)])
def test_a_steady_workload_gets_its_best_length(sequences, context, chance):
    assert share_of_best([Workload(sequences, sequences * context)] * 300, [chance] * 300, sequences) > 0.95


def test_it_follows_contexts_that_grow_and_a_batch_that_drains():
    growing = [Workload(512, 512 * context) for context in range(100, 5000, 12)]
    draining = [Workload(sequences, sequences * 5000) for sequences in range(512, 0, -1)]
    workloads = growing + draining
    assert share_of_best(workloads, [0.75] * len(workloads), 0) > 0.95


def test_it_takes_up_a_drafter_that_begins_to_suit_the_text():
    assert share_of_best([Workload(64, 64 * 5000)] * 2000, [0.01] * 100 + [0.85] * 1900, 0) > 0.85


def test_a_short_block_drafts_as_much_as_it_can():
    assert [draft_lengths(most) for most in (1, 2, 3, 8, 15)] == [[1], [2], [3], [3, 7], [3, 7, 15]]
