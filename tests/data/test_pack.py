import numpy as np
import pytest

from ds_dflash.data.rows.packing import pack


def padding(lengths, row_tokens):
    return 1 - lengths.sum() / (len(list(pack(lengths, row_tokens))) * row_tokens)


@pytest.mark.parametrize("seed", range(25))
def test_every_segment_is_in_one_row_and_no_row_overflows(seed):
    rng = np.random.default_rng(seed)
    row_tokens = int(rng.choice([2, 7, 64, 513, 4096]))
    # Counts on both sides of a window's end.
    count = int(rng.choice([1, 2, 50, 4096, 4097, 8200]))
    lengths = rng.integers(1, rng.integers(1, row_tokens + 1), count, endpoint=True)
    before = lengths.copy()
    rows = list(pack(lengths, row_tokens))
    assert sorted(index for row in rows for index in row) == list(range(count))
    assert all(0 < lengths[row].sum() <= row_tokens for row in rows)
    assert (lengths == before).all()


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.integers(10, 60, 10_000),
        lambda rng: rng.normal(210, 40, 10_000).clip(50),
        lambda rng: rng.lognormal(6.5, 0.9, 10_000).clip(20, 4096),
        lambda rng: rng.integers(200, 2000, 10_000),
        lambda rng: rng.integers(20, 4096, 10_000),
    ],
    ids=["short", "even", "long tail", "medium", "any"],
)
def test_padding_is_under_two_percent(draw):
    assert padding(draw(np.random.default_rng(0)).astype(int), 4096) < 0.02


def test_it_finds_the_exact_fit_that_longest_first_misses():
    assert list(pack(np.array([5, 4, 3, 3, 3, 2]), 10)) == [[0, 2, 5], [1, 3, 4]]


def test_leftovers_move_on_to_the_next_window():
    assert len(list(pack(np.ones(3 * 4096, int), 3000))) == 5


def test_nothing_makes_no_rows():
    assert list(pack(np.array([], int), 8)) == []
