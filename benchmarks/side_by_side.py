"""Timing and profiling several implementations, called subjects, on one device.

Each subject has a process. They compile at the same time, and are then timed in turns.
"""

import multiprocessing
import os
import statistics
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from ds_dflash.device import pick_device
from ds_dflash.planning.timing import Workload, durations

Subject = Callable[[torch.device], Workload]
"""Loads an implementation, and returns the call to time."""
_WARM_UP_CALLS = 4
_TIMED_CALLS = 6
_TURNS = 2
_LISTED_KERNELS = 40


def processes_context() -> Any:
    """A multiprocessing context that forks from a process which has made the slow imports.

    DeepSpeed is not among them, as it would start CUDA.
    """
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["benchmarks.shapes", "benchmarks.side_by_side", "torch._inductor.compile_fx"]
    )
    return context


def compare(subjects: Mapping[str, Subject], profile: bool = False) -> dict[str, dict[str, Any]]:
    """Return each subject's median ``ms``, ``peak_gib`` and profiled ``kernels``, or ``error``."""
    if profile and pick_device().type != "cuda":
        raise SystemExit("--profile lists GPU kernels, and there is no GPU here.")
    context = processes_context()
    pipes = {}
    processes = []
    for name, subject in subjects.items():
        pipes[name], theirs = context.Pipe()
        process = context.Process(target=_serve, args=(subject, theirs))
        process.start()
        processes.append(process)
        theirs.close()
    results = {name: _receive(pipe) for name, pipe in pipes.items()}
    requests = ["time"] * _TURNS
    if profile:
        requests.append("profile")
    for request in requests:
        for name, pipe in pipes.items():
            if "error" not in results[name]:
                pipe.send(request)
                results[name] |= _receive(pipe)
    for process in processes:
        process.kill()
        process.join()
    return results


def show(results: Mapping[str, Mapping[str, Any]]) -> None:
    """Print the profiles, then the table."""
    for name, result in results.items():
        if "kernels" in result:
            print(f"\n{name}: ms, calls, kernel")
            for kernel, ms, calls in result["kernels"]:
                print(f"{ms:8.2f} {calls:4d}  {kernel[:110]}")
    print(f"\n{device_name()}, torch {torch.__version__}")
    print_header("", "ms", "Peak GiB")
    for name, result in results.items():
        if "error" in result:
            print_cells(name, f"failed: {result['error']}", "")
        else:
            print_cells(name, f"{result['ms']:.1f}", f"{result['peak_gib']:.1f}")


def print_header(*titles: str) -> None:
    """Begin a Markdown table."""
    print_cells(*titles)
    print("|---" * len(titles) + "|", flush=True)


def print_cells(*cells: object) -> None:
    """Print a line of a Markdown table, at once, since the next may take minutes."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def exit_if_failed(results: Mapping[str, Mapping[str, Any]]) -> None:
    """Exit with an error if a subject failed. Call it after showing the others' figures."""
    failed = [name for name, result in results.items() if "error" in result]
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


def device_name() -> str:
    """The GPU's name, or "CPU"."""
    return torch.cuda.get_device_name() if pick_device().type == "cuda" else "CPU"


def _receive(pipe: Connection) -> dict[str, Any]:
    try:
        return pipe.recv()
    except EOFError:
        return {"error": "its process died"}


def _serve(subject: Subject, pipe: Connection) -> None:
    """Load the subject, then answer the requests of ``compare`` until it ends this process."""
    device = pick_device()
    on_gpu = device.type == "cuda"
    times = []
    try:
        work = subject(device)
        durations(work, device, _WARM_UP_CALLS)
        answer: dict[str, Any] = {}
        while True:
            if on_gpu:
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
            pipe.send(answer)
            request = pipe.recv()
            durations(work, device, 2)
            if request == "profile":
                answer = {"kernels": kernel_times(work)}
                continue
            times += durations(work, device, _TIMED_CALLS)
            peak_gib = torch.cuda.max_memory_allocated() / 2**30 if on_gpu else float("nan")
            answer = {"ms": 1000 * statistics.median(times), "peak_gib": peak_gib}
    except Exception as error:
        traceback.print_exc()
        pipe.send({"error": f"{type(error).__name__}: {str(error)[:200]}"})


def kernel_times(work: Workload) -> list[tuple[str, float, int]]:
    """Profile the work, and return each GPU kernel's name, ms and calls, the longest first."""
    with torch.profiler.profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    # An annotation, such as an optimizer's, spans kernels that are listed too.
    events = [event for event in profiler.key_averages() if not event.is_user_annotation]
    kernels = [(event.key, event.self_device_time_total / 1000, event.count) for event in events]
    kernels.sort(key=lambda kernel: -kernel[1])
    others = kernels[_LISTED_KERNELS:]
    others_ms = sum(ms for _, ms, _ in others)
    others_calls = sum(calls for _, _, calls in others)
    return [*kernels[:_LISTED_KERNELS], ("all others", others_ms, others_calls)]


def print_kernel_shares(work: Workload, listed: int = 14) -> None:
    """Print each GPU kernel's share of the time from the first one's start to the last's end."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        work()
        torch.cuda.synchronize()
    kernels = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    start = min(event.time_range.start for event in kernels)
    span = max(event.time_range.end for event in kernels) - start
    times: Counter[str] = Counter()
    for event in kernels:
        times[event.name] += event.time_range.elapsed_us()
    calls = Counter(event.name for event in kernels)
    longest = times.most_common(listed)
    for name, time in longest:
        print(f"  {time / span:6.1%} {calls[name]:6} x {time / calls[name]:7.1f} us  {name[:90]}")
    rest = times.total() - sum(time for _, time in longest)
    print(f"  {rest / span:6.1%} other kernels\n  {1 - times.total() / span:6.1%} idle", flush=True)
