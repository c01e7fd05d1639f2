"""Every Python example in the README and the docs runs as it is written, on a tiny target.

An example runs in a folder that has the files named in `write_files`. If a new example needs another, add it there.
"""

import json
import re
import shutil
import textwrap
from pathlib import Path

import pytest
import yaml

import ds_dflash
from tests import tiny
from tests.jobs import REPOSITORY

pytestmark = pytest.mark.slow
PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/**/*.md"))]
PYTHON_BLOCK = re.compile(r"^ *```(?:python|py)\b[^\n]*\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
TARGET = tiny.SMOLLM
"""A folder of this name comes before the Hub's model."""
SMALL_RUN = {
    "data": {"row_tokens": 64, "eval_share": 0.2},
    "drafter": {"num_layers": 1, "block_size": 4, "target_layer_ids": [1, 2]},
    "train": {"max_steps": 2, "rows_per_step": 1, "precision": "fp32"},
    "compile": {"backend": "none"},
    "generate": {"max_new_tokens": 6},
}


def python_blocks(text):
    """Blank lines go before each, so that a traceback gives the line in the page."""
    return [
        "\n" * text.count("\n", 0, block.start(1)) + textwrap.dedent(block[1]) for block in PYTHON_BLOCK.finditer(text)
    ]


EXAMPLES = [
    pytest.param(page, code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, code in enumerate(python_blocks(page.read_text()), 1)
]


def made_small(config):
    return config | {name: config.get(name, {}) | values for name, values in SMALL_RUN.items()}


def write_files():
    tiny.save_target(Path(TARGET), num_hidden_layers=10, max_position_embeddings=8192)
    tiny.save_chats(Path("chats.jsonl"))
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": f"q{number}"}) + "\n" for number in range(20)))
    config = made_small({"target": {"model": TARGET}, "data": {"train": "chats.jsonl"}, "proof": {"max_prompts": 0}})
    config["output_dir"] = "runs/run"
    ds_dflash.fit(config)
    # The example of a loop prints at every tenth step.
    config["train"]["max_steps"] = 10
    config["data"] |= {"train": None, "prompts": "prompts.jsonl"}
    Path("run.yaml").write_text(yaml.safe_dump(config))


def work_in(folder, store, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")


@pytest.fixture(scope="module")
def files(tmp_path_factory, store):
    folder = tmp_path_factory.mktemp("examples")
    with pytest.MonkeyPatch.context() as monkeypatch:
        work_in(folder, store, monkeypatch)
        write_files()
    return folder


@pytest.fixture
def small_fit(monkeypatch):
    """`fit` checks the example's own config and ranks, and then trains a small run on one rank."""
    real_fit = ds_dflash.fit

    def fit(config, ranks=1):
        ds_dflash.check(config, ranks)
        return real_fit(made_small(config) if isinstance(config, dict) else config)

    monkeypatch.setattr(ds_dflash, "fit", fit)


def test_the_examples_are_found():
    text = "```sh\nls\n```\n1. Then:\n\n   ```python\n   if a:\n       b()\n   ```\n```py\nc()\n```\n"
    assert python_blocks(text) == ["\n" * 6 + "if a:\n    b()\n", "\n" * 10 + "c()\n"]
    assert any("ds_dflash.fit(" in example.values[1] for example in EXAMPLES)


@pytest.mark.usefixtures("small_fit")
@pytest.mark.parametrize(("page", "code"), EXAMPLES)
def test_an_example_runs(page, code, files, store, tmp_path, monkeypatch):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    work_in(tmp_path, store, monkeypatch)
    if re.search(r"\b(fit|open_trainer)\(", code):
        shutil.rmtree("runs")
    printed = []
    names = {"__name__": "__main__", "print": lambda *values, **options: printed.append(values)}

    exec(compile(code, str(page), "exec"), names)

    assert bool(printed) == ("print(" in code)
    if re.search(r"\bfit\(", code):
        assert list(Path().glob("**/drafter/model.safetensors"))
