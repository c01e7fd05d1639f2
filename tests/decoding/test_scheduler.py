"""No page is lost, given out twice, or shared for other tokens than it holds."""

import random

import pytest

from ds_dflash.decoding.scheduler import PagePool, pages_for
from ds_dflash.kernels.paged import PAGE


@pytest.mark.parametrize("seed", range(20))
def test_random_sequences_always_find_their_own_tokens(seed):
    rng, pool, content, held, shared = random.Random(seed), PagePool(12), {}, [], 0
    for _ in range(300):
        tokens = [token for _ in range(rng.randint(1, 4)) for token in [rng.randrange(2)] * PAGE] + [7] * rng.randrange(
            2
        )
        pages = pool.match_prefix(tokens)
        known, needed = len(pages), pages_for(len(tokens)) - len(pages)
        if needed <= pool.free:
            pages += pool.allocate(needed)
            content |= {page: tokens[: (index + 1) * PAGE] for index, page in enumerate(pages) if index >= known}
            pool.cache_prefix(pages, tokens)
            held.append((pages, tokens))
            shared += known
        else:
            pool.release(pages)
        for pages, tokens in held:
            assert [content[page] for page in pages] == [tokens[: (n + 1) * PAGE] for n in range(len(pages))]
        assert pool.free == 11 - len({page for pages, _ in held for page in pages} - {0})
        if held and rng.random() < 0.6:
            pool.release(held.pop(rng.randrange(len(held)))[0])
    assert shared > 100 and 0 not in content


def test_the_end_of_an_idle_chain_is_evicted_before_its_start():
    pool, tokens = PagePool(4), list(range(3 * PAGE))
    pool.cache_prefix(pages := pool.allocate(3), tokens)
    pool.release(pages)
    assert pool.allocate(1) == pages[2:]
    assert pool.match_prefix(tokens) == pages[:2]
