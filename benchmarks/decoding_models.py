"""Targets with random weights for the decoding benchmarks, and the profile of a stretch of decoding."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.shapes import write_target
from ds_dflash.config.models import TargetConfig
from ds_dflash.device import pick_device
from ds_dflash.target.model import Target


def random_target(shape: str, fp8: bool = False) -> Any:
    with TemporaryDirectory() as folder:
        config = TargetConfig(model=str(write_target(Path(folder), shape)), random_weights=True)
        return Target(config).load(pick_device(), "fp8" if fp8 else "bf16")


def print_profile(work: Callable[[], object], rows: int = 14) -> None:
    """Each GPU kernel's share of the time from the first one's start to the last one's end."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        work()
        torch.cuda.synchronize()
    kernels = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    span = max(event.time_range.end for event in kernels) - min(
        event.time_range.start for event in kernels
    )
    times: Counter[str] = Counter()
    for event in kernels:
        times[event.name] += event.time_range.elapsed_us()
    calls = Counter(event.name for event in kernels)
    for name, time in times.most_common(rows):
        print(f"  {time / span:6.1%} {calls[name]:6} x {time / calls[name]:7.1f} us  {name[:90]}")
    rest = times.total() - sum(time for _, time in times.most_common(rows))
    print(f"  {rest / span:6.1%} other kernels\n  {1 - times.total() / span:6.1%} idle", flush=True)
