"""No page is lost, given out twice, or shared for other tokens than it holds."""

import random

import pytest

from ds_dflash.decoding.scheduler import Counts, PagePool, Request, Scheduler, pages_for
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


def test_chats_that_outgrow_the_cache_keep_most_of_their_histories():
    rng, turns, chats = random.Random(0), 8, 60
    scheduler = Scheduler(batch_size=64, pages=600, prefix_caching=True, refill_one_in=32, counts=Counts())
    left, asked, prefilled = dict.fromkeys(range(chats), turns), chats * turns * 20, 0

    def next_turn(chat, history):
        return Request(chat, history + [chat] * 20, len(history) + 20, rng.randint(40, 120), rng)

    scheduler.waiting += [next_turn(chat, []) for chat in range(chats)]
    while scheduler.waiting or scheduler.running:
        in_flight = list(scheduler.running)
        prefilled += sum(len(request.tokens_to_prefill) - cached for request, cached in scheduler.admit())
        for request in in_flight:
            request.all_tokens += [request.key] * min(8, request.tokens_left)
        ended = [request for request in scheduler.running if not request.tokens_left]
        for request in ended:
            scheduler.release(request)
        scheduler.reserve(8)
        for request in ended:
            left[request.key] -= 1
            if left[request.key]:
                scheduler.waiting.appendleft(next_turn(request.key, request.all_tokens))
    assert not any(left.values())
    assert asked < prefilled < 4 * asked, prefilled / asked
