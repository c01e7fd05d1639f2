"""Tokenising on several cores: the same result as on one, and no process left behind."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest
import torch

from ds_dflash.data.prepare import prepare
from ds_dflash.data.tokens import workers
from ds_dflash.data.tokens.workers import parallel_map, usable_cores
from ds_dflash.errors import UserError
from tests import tiny
from tests.data.helpers import chat, run_config, write_lines

# The tests ask for more workers than the machine may have cores.
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

# It has no main guard, and handles SIGUSR1 as a rank does.
SCRIPT = """
import os, signal, time
from ds_dflash.data.tokens import workers
workers.usable_cores, workers._BATCH_CHARS = lambda: 2, 1
signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"handled\\n"))
# A shell's background job inherits it ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
def work(line):
    if int(line):
        os.write(1, b"%d\\n" % os.getpid())
        time.sleep(600)
with workers.parallel_map(work, "012345678") as results:
    list(results)
"""


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setattr(workers, "usable_cores", lambda: 3)
    before = psutil.Process().children()
    yield
    assert psutil.Process().children() == before


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(workers, "_BATCH_CHARS", 3)


@contextmanager
def map_numbers(function, numbers):
    with parallel_map(lambda line: function(int(line)), (f"{number:2}" for number in numbers)) as results:
        yield results


def mapped(function, numbers):
    with map_numbers(function, numbers) as results:
        return list(results)


def test_the_rows_and_notes_do_not_depend_on_the_number_of_workers(tmp_path, monkeypatch):
    tokenizer, results = tiny.byte_tokenizer(), []
    for part in range(3):
        rows = [chat(f"q{part} {row}", "a" * (row % 90)) if row % 41 else "{" for row in range(1, 150)]
        write_lines(tmp_path / f"{part}.jsonl", rows)
    for cores, size in ((1, 1), (2, 3000), (5, 700)):
        monkeypatch.setattr(workers, "usable_cores", lambda cores=cores: cores)
        monkeypatch.setattr(workers, "_BATCH_CHARS", size)
        config = run_config(tmp_path / "*.jsonl", row_tokens=100, cache_dir=tmp_path / f"cache{cores}")
        prepared = prepare(config.data, tokenizer, len(tokenizer))
        results.append((prepared.fingerprint, prepared.stats, prepared.notes))
    assert results[0] == results[1] == results[2]
    assert prepared.stats.skipped > 9 and prepared.stats.truncated


def test_small_data_starts_no_worker():
    assert set(mapped(lambda _: os.getpid(), range(1000))) == {os.getpid()}


def test_a_slow_batch_keeps_its_place_and_bounds_what_is_read_ahead(small_batches):
    def work(number):
        time.sleep(0.3 * (number == 10))
        return number, os.getpid()

    items, pids = iter(range(300)), set()
    with map_numbers(work, items) as results:
        for expected, (number, pid) in enumerate(results):
            assert number == expected and 300 - items.__length_hint__() < number + 30
            pids.add(pid)
    assert number == 299 and len(pids - {os.getpid()}) in (2, 3)


@pytest.mark.parametrize(("bad_item", "last_read"), [(21, 23), (23, 21)])
def test_the_first_error_comes_after_all_results_before_it(small_batches, bad_item, last_read):
    def items():
        yield from range(last_read)
        raise UserError(f"at {last_read}")

    def work(number):
        if number == bad_item:
            raise UserError(f"at {number}")
        return number

    results = []
    with pytest.raises(UserError, match="at 21"), map_numbers(work, items()) as each:
        results.extend(each)
    assert results == list(range(21))


def test_a_fault_in_a_worker_keeps_its_kind_and_its_traceback(small_batches):
    with pytest.raises(ZeroDivisionError) as caught:
        mapped(lambda number: 1 / (number - 20), range(30))
    assert caught.traceback[-1].name == "<lambda>"


def test_a_killed_worker_is_named(small_batches):
    parent = os.getpid()
    with pytest.raises(UserError, match=r"ended by signal 9 .*taskset"):
        mapped(lambda _: os.getpid() != parent and os.kill(os.getpid(), signal.SIGKILL), range(30))


def test_a_worker_that_is_killed_as_it_writes_is_named_while_the_caller_is_busy(small_batches):
    with (
        pytest.raises(UserError, match="ended by signal 9"),
        map_numbers(lambda _: (os.getpid(), bytes(1 << 20)), range(99)) as results,
    ):
        os.kill(next(pid for pid, _ in results if pid != os.getpid()), signal.SIGKILL)
        time.sleep(600)


def test_the_global_generator_is_left_alone(small_batches):
    before = torch.get_rng_state()
    assert mapped(abs, range(30)) == list(range(30))
    assert torch.equal(torch.get_rng_state(), before)


def test_leaving_early_ends_the_workers(small_batches):
    with map_numbers(lambda number: time.sleep(600 * (number > 5)) or os.getpid(), range(99)) as results:
        worker = next(pid for pid in results if pid != os.getpid())
    assert not psutil.pid_exists(worker)


@pytest.mark.parametrize("ending", ["Ctrl-C", "kill"])
def test_busy_workers_leave_signals_to_the_parent_and_end_with_it(ending):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SCRIPT], start_new_session=True, **pipes) as parent:
        busy = [psutil.Process(int(parent.stdout.readline())) for _ in range(2)]
        os.killpg(parent.pid, signal.SIGUSR1)
        assert parent.stdout.readline() == "handled\n"
        assert all(worker.status() != psutil.STATUS_ZOMBIE for worker in busy)
        os.killpg(parent.pid, signal.SIGINT) if ending == "Ctrl-C" else parent.kill()
        # The pipes stay open for as long as a worker lives.
        printed, errors = parent.communicate(timeout=60)
    assert (printed, errors.count("Traceback")) == ("", ending == "Ctrl-C")


def test_a_daemonic_process_starts_no_worker(monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert usable_cores() == 1


def test_only_the_cores_that_the_process_may_use_are_counted():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)
