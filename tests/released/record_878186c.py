"""How `tests/fixtures/878186c` was made. It stands for what users have on disk, so never make it anew.

In an empty folder: DS_ACCELERATOR=cpu PYTHONPATH=RELEASE python THIS_FILE, where RELEASE is a checkout of that commit.
"""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import documented

import ds_dflash

RELEASE = Path(ds_dflash.__file__).parent.parent
FIRST_FIXTURES = Path(__file__).parent.parent / "fixtures/released"
CONFIG = """\
recipe: tuned
target: {model: target}
data: {SOURCE, row_tokens: 64, eval_share: 0.2, cache_dir: cache}
drafter: {num_layers: 1, block_size: 4, target_layer_ids: [0, 1]}
train: {max_steps: 4, rows_per_step: 2, precision: fp32, log_every_steps: 1}
checkpoint: {every_steps: 2}
compile: {backend: none}
generate: {max_new_tokens: 6, batch_size: 1}
"""
VARIANTS = {
    "dflash": [],
    "dflash2": ["drafter.variant=dflash2", "drafter.selector_rank=2", "drafter.conv_group_size=8"],
    "dspark": ["drafter.variant=dspark", "drafter.markov_rank=2"],
}
RANK_THAT_STOPS_IN_STEP_2 = """
import os, signal, socket, time
from ds_dflash.train import main
from ds_dflash.training import trainer
def rate(train, step, steps, real=trainer.learning_rate):
    if step == 2:
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(2)
    return real(train, step, steps)
trainer.learning_rate = rate
socket.gethostname = lambda: "localhost"
main()
"""


def fit(config, output, overrides=()):
    return ds_dflash.fit(ds_dflash.load_config(config, [f"output_dir={output}", *overrides]))


def stop_in_training():
    """On one target rank and two drafter ranks."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-c", RANK_THAT_STOPS_IN_STEP_2, "--config", "run.yaml", "output_dir=stopped"]
    command += ["topology.drafter_ranks=2", *VARIANTS["dflash2"]]
    shared = os.environ | {"WORLD_SIZE": "3", "LOCAL_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    ranks = [subprocess.Popen(command, env=shared | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "012"]
    assert [rank.wait() for rank in ranks] == [0, 0, 0]


@contextlib.contextmanager
def interrupted_after_three_responses():
    journal_class = documented.find("generation.journal:Journal")

    def add(journal, outcome, real=journal_class.add):
        if journal.count_done() == 3:
            raise KeyboardInterrupt
        real(journal, outcome)

    with mock.patch.object(journal_class, "add", add), contextlib.suppress(KeyboardInterrupt):
        yield


def record_stores():
    stop_in_training()
    for variant, overrides in VARIANTS.items():
        shutil.copytree(fit("run.yaml", f"whole/{variant}", overrides).drafter, f"exports/{variant}")
    with (
        mock.patch("ds_dflash.job.phases.settle", side_effect=KeyboardInterrupt),
        contextlib.suppress(KeyboardInterrupt),
    ):
        fit("from_prompts.yaml", "answered")
    with interrupted_after_three_responses():
        fit("from_prompts.yaml", "answering")
    ds_dflash.generate("run.yaml", "prompts.jsonl", "finished.jsonl")
    with interrupted_after_three_responses():
        ds_dflash.generate("run.yaml", "prompts.jsonl", "unfinished.jsonl")
    return fit("from_prompts.yaml", "finished")


def record_promises(result):
    fit("run.yaml", "whole/paper", ["recipe=paper", "data.anchors_per_row=8"])
    reference = (RELEASE / "docs/config.md").read_text()
    evaluations = {}
    for variant in VARIANTS:
        report = json.loads(documented.printed([*documented.EVAL, "--drafter", f"exports/{variant}"]))
        evaluations[variant] = {key: report[key] for key in ("accepted_length", "rounds", "tokens", "lossless")}
    return {
        "variants": VARIANTS,
        "parameters": {name: documented.parameters(name) for name in documented.FUNCTIONS + documented.VARIANT_METHODS},
        "flags": {command: documented.flags(command) for command in documented.COMMANDS},
        "json_keys": {command: documented.json_keys(command) for command in documented.JSON_COMMANDS},
        "config_keys": re.findall(r"^\| `([\w.]+)` \|", reference, re.MULTILINE),
        "paper_config": documented.resolved_config("whole/paper"),
        "output_files": documented.output_files("finished"),
        "metric_names": documented.metric_names("finished"),
        "launch_output_files": documented.output_files("stopped"),
        "launch_metric_names": documented.metric_names("stopped"),
        "fit_result": vars(result),
        "evaluations": evaluations,
        "decoded": {variant: documented.decode_from_python(f"exports/{variant}") for variant in VARIANTS},
    }


def main():
    shutil.copytree(FIRST_FIXTURES / "target", "target")
    shutil.copy(FIRST_FIXTURES / "chats.jsonl", "chats.jsonl")
    shutil.copytree(RELEASE / "ds_configs", "ds_configs")
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": f"q{number}"}) + "\n" for number in range(20)))
    Path("run.yaml").write_text(CONFIG.replace("SOURCE", "train: chats.jsonl"))
    Path("from_prompts.yaml").write_text(CONFIG.replace("SOURCE", "prompts: prompts.jsonl"))
    with mock.patch("socket.gethostname", return_value="localhost"):
        promises = record_promises(record_stores())
    Path("promises.json").write_text(json.dumps(promises, indent=1, default=str) + "\n")

    for leftover in ("target", "whole", "mlruns", "stopped/logs"):
        shutil.rmtree(leftover)
    for leftover in ("chats.jsonl", "mlflow.db"):
        Path(leftover).unlink()
    # The tests put their own folder in its place.
    for state in Path().glob("*/mlflow.json"):
        state.write_text(state.read_text().replace(str(Path.cwd()), "WORKING_FOLDER"))


if __name__ == "__main__":
    main()
