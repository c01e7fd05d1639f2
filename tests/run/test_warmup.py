"""Compiling: in turns, once, and never beside another thread's FX trace."""

import functools
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from ds_dflash.compiler import CompiledCodeError, Compiler
from ds_dflash.distributed.launch import kept_environment
from ds_dflash.training.drafter_role import DrafterRole
from ds_dflash.training.target_role import TargetRole
from tests.jobs import Job, distance, final_weights

ORDER = [[3], [1], [0, 2]]
AOT = "compile.backend=aot_eager"


def scalar_kernels(rank):
    """They build much sooner, and no rank has to try out the CPU's vector instructions."""
    torch._inductor.config.cpp.vec_isa_ok = False


def test_turns_follow_the_order_and_later_ranks_hit_the_cache(train):
    # 52 varied rows and two evaluations follow the warm-up, and any recompile would end the job.
    recipe = "drafter.num_layers=1", "train.rows_per_step=2", "train.max_steps=26", "train.eval_every_steps=13"
    launch = "topology.drafter_ranks=2", "compile.backend=inductor", f"warmup.order={ORDER}"
    job = train(4, *launch, *recipe, hook=scalar_kernels)
    records = json.loads((job.folder / "warmup.json").read_text())
    assert [(record["rank"], record["role"]) for record in records] == list(enumerate(["drafter"] * 2 + ["target"] * 2))
    for earlier, later in pairwise(ORDER):
        assert max(records[rank]["finished"] for rank in earlier) <= min(records[rank]["started"] for rank in later)
    for first, later in ((1, 0), (3, 2)):
        assert records[first]["graphs"] == records[later]["graphs"] > 0
        assert records[first]["cache_misses"] > 0 == records[later]["cache_misses"]
        assert records[later]["cache_hits"] >= records[first]["cache_misses"]
    assert distance(final_weights(job.folder), final_weights(train(1, *recipe).folder)) < 1e-3


def skip_rehearsal(rank):
    DrafterRole.warm_up = TargetRole.warm_up = lambda *_: None


def test_the_warm_up_leaves_no_trace_in_the_run(train):
    assert distance(final_weights(train(1, hook=skip_rehearsal).folder), final_weights(train(1).folder)) == 0


def change_a_shape(rank):
    real = DrafterRole.warm_up

    def rehearse(self, payload, evaluates):
        real(self, payload, evaluates)
        self.drafter.hidden_norm.eps *= 2

    DrafterRole.warm_up = rehearse


def test_a_late_recompile_is_an_error_that_names_the_guard(run_config, tmp_path):
    job = Job(run_config, tmp_path / "out", 1, (AOT, "drafter.num_layers=1"), change_a_shape).start().wait(False)
    assert "Detected recompile" in job.output
    assert "norm.eps ==" in job.output


def dawdle(rank):
    if rank == 1:
        TargetRole.warm_up = lambda _: time.sleep(600)


def test_the_timeout_names_the_rank_whose_turn_it_is(run_config, tmp_path):
    job = Job(run_config, tmp_path / "out", 3, ("warmup.timeout_s=2", "warmup.order=[[1], [0, 2]]"), dawdle)
    output = job.start().wait(succeeds=False).output
    assert output.count("error:") == 1
    assert "Rank 1 (target)" in output
    assert "warm-up turn took over 2 s (warmup.timeout_s)" in output


@contextmanager
def another_thread_traces():
    inside, release = threading.Event(), threading.Event()

    def traced(x):
        inside.set()
        release.wait()
        return x + 1

    thread = threading.Thread(target=make_fx(traced), args=(torch.ones(2),))
    thread.start()
    inside.wait()
    try:
        yield
    finally:
        release.set()
        thread.join()


def double(x):
    return 2 * x


def test_threads_meet_the_fx_tracing_race_and_our_wrapper_explains_it():
    torch.compiler.reset()
    x = torch.ones(2)
    plain, ours = torch.compile(double, backend="aot_eager"), Compiler("aot_eager", x.device)(double)
    assert plain(x).tolist() == ours(x).tolist() == [2, 2]
    with another_thread_traces():
        if torch.__version__ >= "2.14":
            # Each thread has a flag of its own.
            assert plain(x).tolist() == ours(x).tolist() == [2, 2]
        else:
            with pytest.raises(RuntimeError, match="FX to symbolically trace"):
                plain(x)
            with pytest.raises(CompiledCodeError, match="while an FX trace is running in this process"):
                ours(x)
    with pytest.raises(CompiledCodeError, match="while an FX trace is running in this process"):
        make_fx(lambda traced: ours(traced))(x)
    with ThreadPoolExecutor(1) as pool, pytest.raises(CompiledCodeError, match="Call it from the main thread"):
        pool.submit(ours, x).result()


def trace_beside_compiled_code(folder, rank):
    """The drafter holds a trace open from before the target's first row until that row is done."""
    tracing, computed = Path(folder, "tracing"), Path(folder, "computed")
    rehearse, serve = DrafterRole.warm_up, TargetRole.serve

    def wait_for(path):
        while not path.exists():
            time.sleep(0.05)

    def draws_after_tracing(self, item, real=DrafterRole.draws):
        if rehearsed and not tracing.exists():
            with another_thread_traces():
                tracing.touch()
                wait_for(computed)
        return real(self, item)

    def serve_after_a_row(self, *args):
        wait_for(tracing)
        self.warm_up()
        computed.touch()
        serve(self, *args)

    rehearsed = []
    DrafterRole.warm_up = lambda *args: rehearsed.append(rehearse(*args))
    DrafterRole.draws, TargetRole.serve = draws_after_tracing, serve_after_a_row


def test_one_rank_traces_while_another_runs_compiled_code(train, tmp_path):
    job = train(2, AOT, hook=functools.partial(trace_beside_compiled_code, tmp_path))
    assert (tmp_path / "computed").exists()
    assert all(record["graphs"] for record in json.loads((job.folder / "warmup.json").read_text()))
    assert distance(final_weights(job.folder), final_weights(train(1).folder)) < 1e-4


def test_each_phase_of_start_up_is_named_once_and_in_order(train):
    lines = train(2).output.splitlines()
    assert lines[0] == "start-up  importing torch on 2 ranks"
    phases = [line.removeprefix("start-up  ") for line in lines if line.startswith("start-up  ")]
    expected = ["importing libraries", "connecting to the other ranks", "importing DeepSpeed", "fetching the target"]
    expected += ["loading the drafter", "warming up rank 0", "warming up rank 1", "done; training"]
    assert [phase for phase in phases if phase in expected] == expected


def test_compile_workers_are_not_ended_between_phases(monkeypatch):
    from torch._inductor import async_compile

    pools = []
    monkeypatch.setattr(async_compile, "SubprocPool", lambda *_, **options: pools.append(options) or Mock())
    monkeypatch.setattr(async_compile, "_pool_set", set())
    with torch._inductor.config.patch(quiesce_async_compile_pool=True, compile_threads=2):
        Compiler("inductor", torch.device("cpu"))
        async_compile.AsyncCompile.process_pool.__wrapped__()
    assert pools == [{"quiesce": False}]


def test_the_first_line_needs_no_torch(run_config, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch is imported')")
    command = [sys.executable, "-m", "ds_dflash.train", "--config", str(run_config)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (result.stdout, result.stderr) == ("start-up  importing torch on 1 rank\n", "torch is imported\n")


def test_each_host_has_its_own_triton_cache_unless_the_site_names_one(tmp_path, monkeypatch):
    def caches_on(host):
        monkeypatch.setattr("socket.gethostname", lambda: host)
        with kept_environment():
            Compiler("none", torch.device("cpu"), tmp_path)
            return os.environ["TORCHINDUCTOR_CACHE_DIR"], os.environ["TRITON_CACHE_DIR"]

    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    assert caches_on("first") == (str(tmp_path), f"{tmp_path}/triton/first")
    assert caches_on("second") == (str(tmp_path), f"{tmp_path}/triton/second")
    monkeypatch.setenv("TRITON_CACHE_DIR", "/scratch/triton")
    assert caches_on("first") == (str(tmp_path), "/scratch/triton")
