"""Decides which requests run, and gives each a slot in the batch and pages of the KV cache.

It touches no tensors. With prefix caching, full pages are shared between sequences that start
alike, and are kept after their last use until their room is needed.
"""

import random
from array import array
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import xxhash

from ds_dflash.kernels.paged import PAGE

HEADROOM_PAGES = 4
"""No request is admitted unless each running one can still grow by this many pages."""


@dataclass(frozen=True)
class Round:
    """One draft and its verification."""

    draft: list[int]
    accepted: int
    """The number of leading draft tokens that went into the response."""
    produced: int
    """That number plus one for the target's own next token, unless the response ended first."""


@dataclass(eq=False)
class Request:
    """A prompt, and its response so far."""

    key: int
    """The number by which the caller of ``Engine.submit`` knows this request."""
    all_tokens: list[int]
    """The prompt's tokens, followed by the response's."""
    prompt_tokens: int
    """The prompt's length."""
    max_new_tokens: int
    rng: random.Random
    rounds: list[Round] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    slot: int = 0
    """Its batch slot while it runs, and otherwise 0. Slot 0 itself is for padding the batch."""
    uniforms: list[float] = field(default_factory=list)
    """The numbers that were drawn from ``rng`` and are not used up yet."""
    image_ids: list[int] = field(default_factory=list)
    """Those of the prompt's images."""

    @property
    def tokens(self) -> list[int]:
        """The response's tokens."""
        return self.all_tokens[self.prompt_tokens :]

    @property
    def tokens_left(self) -> int:
        """How many more tokens the response may have."""
        return self.prompt_tokens + self.max_new_tokens - len(self.all_tokens)

    @property
    def tokens_to_prefill(self) -> list[int]:
        """What must be cached before a round: the prompt, and the response but its last token."""
        return self.all_tokens[: max(self.prompt_tokens, len(self.all_tokens) - 1)]

    @property
    def is_running(self) -> bool:
        return self.slot != 0

    def next_uniforms(self, count: int) -> list[float]:
        """Return its next random numbers, without using them up."""
        self.uniforms += [self.rng.random() for _ in range(count - len(self.uniforms))]
        return self.uniforms[:count]


@dataclass
class Counts:
    """What an engine has done so far."""

    prefilled: int = 0
    """The tokens that were computed in prefill, and so not found in the cache."""
    preemptions: int = 0
    """How often a running request lost its pages, and had to be prefilled again."""
    short_of_pages: int = 0
    """How often a prompt had to wait for memory."""
    rounds: int = 0
    """The rounds of all sequences, without those that came after a response's end."""
    produced: int = 0
    """The tokens that those rounds yielded. Each response's first comes from prefill instead."""
    rounds_by_length: Counter[int] = field(default_factory=Counter)
    produced_by_length: Counter[int] = field(default_factory=Counter)
    """The two above by their draft length, unless that is fixed."""
    seconds: float = 0.0
    """The time spent in rounds, without compiling and capturing CUDA graphs. It includes the
    launch of a prefill behind them, unless the engine has ``times_rounds``."""


class Scheduler:
    """Keeps the waiting and the running requests, and adds to ``counts`` when memory runs short.

    A prefill of a few prompts costs as much as a round. So admission waits until there is room for
    one new request for every ``refill_one_in`` running ones, or for all that are waiting.
    """

    def __init__(
        self, batch_size: int, pages: int, prefix_caching: bool, refill_one_in: int, counts: Counts
    ) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._free_slots = list(range(batch_size, 0, -1))
        self._pool = PagePool(pages)
        self._prefix_caching = prefix_caching
        self._refill_one_in = refill_one_in
        self._counts = counts

    def admit(self) -> list[tuple[Request, int]]:
        """Start waiting requests. Return each with the number of its tokens that are cached."""
        wanted = min(len(self.waiting), len(self.running) // self._refill_one_in)
        if wanted > 1:
            if wanted > len(self._free_slots):
                return []
            requests = islice(self.waiting, wanted)
            pages = sum(pages_for(len(request.all_tokens)) for request in requests)
            if pages > self._spare_pages():
                self._counts.short_of_pages += 1
                return []
        admitted = []
        while self.waiting and self._free_slots:
            cached_len = self._try_to_start(self.waiting[0])
            if cached_len is None:
                self._counts.short_of_pages += 1
                break
            admitted.append((self.waiting.popleft(), cached_len))
        return admitted

    def reserve(self, new_tokens: int) -> None:
        """Give each running request pages for so many more tokens.

        If the pages run out, the newest request is preempted: it goes back to the queue's front.
        """
        for request in self.running:
            needed = pages_for(len(request.all_tokens) + new_tokens) - len(request.pages)
            while needed > self._pool.free and request.is_running:
                newest = self.running[-1]
                self.waiting.appendleft(newest)
                self.release(newest)
                self._counts.preemptions += 1
            if needed > 0 and request.is_running:
                request.pages += self._pool.allocate(needed)

    def release(self, request: Request) -> None:
        """Take back the slot and the pages of a request that has ended, or is preempted."""
        if self._prefix_caching:
            self._pool.cache_prefix(request.pages, request.all_tokens[:-1])
        self._pool.release(request.pages)
        self._free_slots.append(request.slot)
        self.running.remove(request)
        request.pages = []
        request.slot = 0

    def _try_to_start(self, request: Request) -> int | None:
        """Start the request, and return how many of its tokens are cached already.

        If there are too few pages for its other tokens, leave it waiting and return None.
        """
        shared = []  # the cached pages that hold its prefix
        if self._prefix_caching:
            # The last token is always computed, since its logits are needed.
            shared = self._pool.match_prefix(request.tokens_to_prefill[:-1])
        needed = pages_for(len(request.all_tokens)) - len(shared)
        if needed > self._spare_pages():
            self._pool.release(shared)
            return None
        request.pages = shared + self._pool.allocate(needed)
        request.slot = self._free_slots.pop()
        self.running.append(request)
        if self._prefix_caching:
            # A layer caches all the keys of a pass before it reads any, so prompts can share pages
            # within one prefill.
            self._pool.cache_prefix(request.pages, request.tokens_to_prefill)
        return len(shared) * PAGE

    def _spare_pages(self) -> int:
        return self._pool.free - HEADROOM_PAGES * len(self.running)


class PagePool:
    """Allocates the pages of the KV cache. It never gives out page 0, which is for padding."""

    def __init__(self, pages: int) -> None:
        self._unused = list(range(pages - 1, 0, -1))
        self._ref_counts = [0] * pages
        self._page_by_hash: dict[int, int] = {}
        self._hash_by_page: dict[int, int] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()
        """The cached pages that no request holds, with the least recently used first."""

    @property
    def free(self) -> int:
        return len(self._unused) + len(self._evictable)

    def allocate(self, count: int) -> list[int]:
        """Take ``count`` pages, evicting cached ones if there are too few unused ones."""
        pages = [self._unused.pop() if self._unused else self._evict() for _ in range(count)]
        for page in pages:
            self._ref_counts[page] = 1
        return pages

    def match_prefix(self, tokens: Sequence[int]) -> list[int]:
        """Take a reference to each cached page that holds the start of ``tokens``."""
        pages = []
        for page_hash in _page_hashes(tokens):
            page = self._page_by_hash.get(page_hash)
            if page is None:
                break
            self._ref_counts[page] += 1
            self._evictable.pop(page, None)
            pages.append(page)
        return pages

    def cache_prefix(self, pages: Sequence[int], tokens: Sequence[int]) -> None:
        """Let other requests share those of ``pages`` that ``tokens`` fill."""
        for page, page_hash in zip(pages, _page_hashes(tokens), strict=False):
            if page_hash not in self._page_by_hash:
                self._page_by_hash[page_hash] = page
                self._hash_by_page[page] = page_hash

    def release(self, pages: Sequence[int]) -> None:
        """Drop one reference to each of a sequence's pages."""
        # A page is of no use without those before it, so the last must be evicted first.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            if page in self._hash_by_page:
                self._evictable[page] = None
            else:
                self._unused.append(page)

    def _evict(self) -> int:
        page, _ = self._evictable.popitem(last=False)
        page_hash = self._hash_by_page.pop(page)
        del self._page_by_hash[page_hash]
        return page


def pages_for(tokens: int) -> int:
    """Return the number of pages that hold so many tokens."""
    return (tokens + PAGE - 1) // PAGE


def _page_hashes(tokens: Sequence[int]) -> Iterator[int]:
    """Yield, for each full page, a hash of all the tokens up to its end."""
    digest = xxhash.xxh3_128()
    packed = array("q", tokens)
    for end in range(PAGE, len(packed) + 1, PAGE):
        digest.update(packed[end - PAGE : end])
        yield digest.intdigest()
