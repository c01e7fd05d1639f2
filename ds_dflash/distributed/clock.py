"""Measuring how long a device has nothing to do, without making the host wait for it."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class IdleClock:
    """On a GPU, a host that waits is no loss while the device still has work queued; so the device's time counts."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._spans: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()
        self.seconds = 0.0
        """The total so far. On a GPU it lags by the work that is still queued."""

    @contextmanager
    def waiting(self) -> Iterator[None]:
        if not self._on_gpu:
            start = time.perf_counter()
            yield
            self.seconds += time.perf_counter() - start
            return
        before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        before.record()
        yield
        after.record()
        self._spans.append((before, after))
        while self._spans and self._spans[0][1].query():
            before, after = self._spans.popleft()
            self.seconds += before.elapsed_time(after) / 1000
