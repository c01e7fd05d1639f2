"""How `tests/fixtures/released` was made. It stands for what users have on disk, so never make it anew.

In an empty folder: PYTHONPATH=RELEASE:TESTS python -m released.record, where RELEASE is a checkout of commit 53fb72a
and TESTS is this repository's `tests`. The stored `promises.json` also lists that release's Python names, which no
test reads: only the names in the docs are promised.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import tiny
from released import surface

import ds_dflash
from ds_dflash import cli
from ds_dflash.generation.journal import Journal

RELEASE = Path(ds_dflash.__file__).parent.parent
CONFIG = """\
target: {model: target}
data: {train: chats.jsonl, row_tokens: 64, anchors_per_row: 8, eval_share: 0.1, cache_dir: cache}
drafter: {num_layers: 1, block_size: 4, target_layer_ids: [0, 1]}
train: {max_steps: 4, rows_per_step: 2, lr: 0.01, precision: fp32, log_every_steps: 1}
checkpoint: {every_steps: 2}
compile: {backend: none}
generate: {max_new_tokens: 6, batch_size: 1}
"""
VARIANTS = {
    "dflash": [],
    "dflash2": [
        "drafter.variant=dflash2",
        "drafter.selector_rank=2",
        "drafter.conv_group_size=8",
        "loss.weights=dpace",
    ],
    "dspark": ["drafter.variant=dspark", "drafter.markov_rank=2"],
}
STOP_IN_STEP_2 = """
import os, signal, time
from ds_dflash.training import loop
def rate(train, step, steps, real=loop.learning_rate):
    if step == 2:
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(2)
    return real(train, step, steps)
loop.learning_rate = rate
"""


def train(output, overrides, first=""):
    code = f"{first}\nfrom ds_dflash.train import main\nmain()"
    subprocess.run([sys.executable, "-c", code, "--config", "run.yaml", f"output_dir={output}", *overrides], check=True)


def generate(out):
    return cli.main(["generate", "--config", "run.yaml", "--prompts", "prompts.jsonl", "--out", out])


def add_three(journal, outcome, real=Journal.add):
    if journal.count_done() == 3:
        raise KeyboardInterrupt
    real(journal, outcome)


def main():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "head_dim": 8}
    tiny.save_target("target", "llama", **sizes, num_attention_heads=2, num_key_value_heads=1)
    tiny.save_chats(Path("chats.jsonl"), 20)
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": f"q{number}"}) + "\n" for number in range(6)))
    Path("run.yaml").write_text(CONFIG)
    shutil.copytree(RELEASE / "ds_configs", "ds_configs")
    train("stopped", [], STOP_IN_STEP_2)
    for variant, overrides in VARIANTS.items():
        train(f"whole/{variant}", overrides)
        shutil.copytree(f"whole/{variant}/drafter", f"exports/{variant}")
    assert generate("finished.jsonl") == 0
    with mock.patch.object(Journal, "add", add_three):
        assert generate("unfinished.jsonl") == 130
    promises = {
        "variants": VARIANTS,
        "flags": {command: surface.flags(command) for command in surface.COMMANDS},
        "json_keys": {command: surface.json_keys(command) for command in surface.JSON_COMMANDS},
        "config_defaults": surface.config_defaults(),
        "output_files": surface.output_files(Path("whole/dflash")),
        "metric_names": surface.metric_names(Path("whole/dflash")),
        "evaluations": {
            variant: json.loads(surface.printed([*surface.EVAL, "--drafter", f"exports/{variant}"]))["rounds"]
            for variant in VARIANTS
        },
    }
    Path("promises.json").write_text(json.dumps(promises, indent=1) + "\n")
    for leftover in ("whole", "mlruns", "stopped/logs"):
        shutil.rmtree(leftover)
    Path("mlflow.db").unlink()


if __name__ == "__main__":
    main()
