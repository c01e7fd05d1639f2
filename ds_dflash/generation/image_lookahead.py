"""Decoding the images of the next records in threads, so that making their requests is quick."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

from ds_dflash.data.conversations.conversation import BadRecord, Conversation, images_in
from ds_dflash.images.processor import ImageProcessor
from ds_dflash.images.table import Layout
from ds_dflash.target.vision import THREADS

_RECORDS_AHEAD = 64
_Numbered = tuple[int, Conversation | BadRecord]


def with_images_measured(
    records: Iterable[_Numbered], processor: ImageProcessor
) -> Iterator[_Numbered]:
    """Yield the records, each once ``processor`` knows its images. Text is not read ahead.

    An image that cannot be used raises its error later, when its request is made.
    """
    pending: deque[tuple[_Numbered, list[Future[Layout]]]] = deque()
    with ThreadPoolExecutor(THREADS, "images") as pool:
        for number, record in records:
            urls = images_in(record.messages) if isinstance(record, Conversation) else []
            layouts = [pool.submit(processor.layout, url) for url in urls]
            pending.append(((number, record), layouts))
            while pending and (len(pending) > _RECORDS_AHEAD or not pending[0][1]):
                numbered, layouts = pending.popleft()
                wait(layouts)
                yield numbered
        for numbered, layouts in pending:
            wait(layouts)
            yield numbered
