"""Timing several subjects on one device in one run. Their processes compile together and are timed in turns."""

import multiprocessing
import os
import statistics
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

import torch

from ds_dflash.device import pick_device
from ds_dflash.planning.timing import Workload, durations

Subject = Callable[[torch.device], Workload]
_WARM_UP, _REPEATS, _ROUNDS = 4, 6, 2


def processes_context() -> Any:
    """Forks from a process that has made the slow imports. DeepSpeed is not among them, as it would start CUDA."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["benchmarks.shapes", "benchmarks.side_by_side", "torch._inductor.compile_fx"]
    )
    return context


def compare(subjects: Mapping[str, Subject], profile: bool = False) -> dict[str, dict[str, Any]]:
    """For each subject: median ``ms`` and ``peak_gib``, and if asked its ``kernels`` in ms; or its ``error``."""
    if profile and pick_device().type != "cuda":
        raise SystemExit("--profile lists GPU kernels, and there is no GPU here.")
    context, pipes, processes = processes_context(), {}, []
    for name, subject in subjects.items():
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=_serve, args=(subject, theirs)))
        processes[-1].start()
        theirs.close()
    results = {name: _answer(pipe) for name, pipe in pipes.items()}
    for request in ["time"] * _ROUNDS + ["profile"] * profile:
        for name, pipe in pipes.items():
            if "error" not in results[name]:
                pipe.send(request)
                results[name] |= _answer(pipe)
    for process in processes:
        process.kill()
        process.join()
    return results


def show(results: Mapping[str, Mapping[str, Any]]) -> None:
    """Print profiles, then the table."""
    for name, result in results.items():
        if "kernels" in result:
            print(f"\n{name}: ms, calls, kernel")
            for kernel, ms, calls in result["kernels"]:
                print(f"{ms:8.2f} {calls:4d}  {kernel[:110]}")
    print(f"\n{device_name()}, torch {torch.__version__}\n| | ms | Peak GiB |\n|---|---|---|")
    for name, result in results.items():
        cells = (
            f"failed: {result['error']} |"
            if "error" in result
            else f"{result['ms']:.1f} | {result['peak_gib']:.1f}"
        )
        print(f"| {name} | {cells} |", flush=True)


def exit_if_failed(results: Mapping[str, Mapping[str, Any]]) -> None:
    """For after the others' figures have been shown."""
    if failed := [name for name, result in results.items() if "error" in result]:
        raise SystemExit(f"Failed: {', '.join(failed)}")


def device_name() -> str:
    """For a report."""
    return torch.cuda.get_device_name() if pick_device().type == "cuda" else "CPU"


def _answer(pipe: Connection) -> dict[str, Any]:
    try:
        return pipe.recv()
    except EOFError:
        return {"error": "its process died"}


def _serve(subject: Subject, pipe: Connection) -> None:
    device, times = pick_device(), []
    try:
        work = subject(device)
        durations(work, device, _WARM_UP)
        answer: dict[str, Any] = {}
        while True:
            if device.type == "cuda":
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
            pipe.send(answer)
            request = pipe.recv()
            durations(work, device, 2)
            if request == "profile":
                answer = {"kernels": kernel_times(work)}
                continue
            times += durations(work, device, _REPEATS)
            peak = (
                torch.cuda.max_memory_allocated() / 2**30 if device.type == "cuda" else float("nan")
            )
            answer = {"ms": 1000 * statistics.median(times), "peak_gib": peak}
    except Exception as error:
        traceback.print_exc()
        pipe.send({"error": f"{type(error).__name__}: {str(error)[:200]}"})


def kernel_times(work: Workload) -> list[tuple[str, float, int]]:
    """The ms and the calls of each GPU kernel."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    # An annotation, such as an optimizer's, spans kernels that are listed too.
    events = [event for event in profiler.key_averages() if not event.is_user_annotation]
    rows = [(event.key, event.self_device_time_total / 1000, event.count) for event in events]
    rows.sort(key=lambda row: -row[1])
    return [
        *rows[:40],
        ("all others", sum(row[1] for row in rows[40:]), sum(row[2] for row in rows[40:])),
    ]
