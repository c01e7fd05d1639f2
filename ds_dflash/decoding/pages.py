"""Which sequence holds which pages of the cache. Full pages are shared, and kept until their room is needed."""

from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence

import xxhash

from ds_dflash.kernels.paged import PAGE


class PagePool:
    """Page 0 is never given out: it takes what padding writes."""

    def __init__(self, pages: int) -> None:
        self._unused = list(range(pages - 1, 0, -1))
        self._holders = [0] * pages
        self._by_name: dict[int, int] = {}
        self._names: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        """Named pages that nobody holds, the longest idle first."""

    @property
    def free(self) -> int:
        return len(self._unused) + len(self._idle)

    def take(self, count: int) -> list[int]:
        pages = [self._unused.pop() if self._unused else self._evict() for _ in range(count)]
        for page in pages:
            self._holders[page] = 1
        return pages

    def share(self, tokens: Sequence[int]) -> list[int]:
        """Take hold of the pages that already have the start of these tokens."""
        pages = []
        for name in _page_names(tokens):
            if (page := self._by_name.get(name)) is None:
                break
            self._holders[page] += 1
            self._idle.pop(page, None)
            pages.append(page)
        return pages

    def offer(self, pages: Sequence[int], tokens: Sequence[int]) -> None:
        """Let others share the pages that these tokens fill."""
        for page, name in zip(pages, _page_names(tokens), strict=False):
            if self._by_name.setdefault(name, page) == page:
                self._names[page] = name

    def release(self, pages: Sequence[int]) -> None:
        # A page is of no use without those before it, so the last must be evicted first.
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page] and page in self._names:
                self._idle[page] = None
            elif not self._holders[page]:
                self._unused.append(page)

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._by_name[self._names.pop(page)]
        return page


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def _page_names(tokens: Sequence[int]) -> Iterator[int]:
    """For each full page, a hash of all tokens up to its end."""
    digest, packed = xxhash.xxh3_128(), array("q", tokens)
    for end in range(PAGE, len(packed) + 1, PAGE):
        digest.update(packed[end - PAGE : end])
        yield digest.intdigest()
