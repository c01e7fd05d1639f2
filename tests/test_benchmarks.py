"""The benchmarks, run as programs."""

import subprocess
import sys

import pytest

from tests import tiny
from tests.jobs import REPOSITORY

# In one process, as each would import torch.
PRINT_EACH_HELP = """
import contextlib, runpy, sys
names = sys.argv[1:]
sys.argv[1:] = ["--help"]
for name in names:
    with contextlib.suppress(SystemExit):
        runpy.run_module(name, run_name="__main__")
"""


def python(*words):
    done = subprocess.run([sys.executable, *words], cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_examples_of_the_races_arithmetic_hold():
    assert "6 passed" in python("-m", "doctest", "-v", "benchmarks/race_results.py")


def test_every_benchmark_starts():
    paths = sorted(REPOSITORY.glob("benchmarks/*.py"))
    programs = [f"benchmarks.{path.stem}" for path in paths if '"__main__"' in path.read_text()]
    assert "benchmarks.race" in programs
    assert python("-c", PRINT_EACH_HELP, *programs).count("usage: ") == len(programs)


@pytest.mark.slow
def test_an_entry_of_a_sweep_sets_any_key(run_config, tmp_path):
    other = f"target.model={tiny.save_target(tmp_path, hidden_size=96)}"
    entries = ["--entry", "first", "--entry", "other", other, "drafter.block_size=3", "train.max_steps=3"]
    shown = python("-m", "benchmarks.sweep", run_config, "train.max_steps=2", "--workers", "1", *entries)
    assert "| first | 2 |" in shown and "| other | 3 |" in shown
