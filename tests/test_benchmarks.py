"""The benchmarks, run as programs."""

import subprocess
import sys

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
