"""How `tests/fixtures/stopped_on_logs` was made. It stands for what users have on disk, so never make it anew.

In an empty folder, for each release: PYTHONPATH=RELEASE python record_logs.py TARGET, where RELEASE is a checkout of
commit 53fb72a or 878186c, and TARGET is `tests/fixtures/released/target`.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import ds_dflash

CONFIG = """\
target: {model: target}
data: {train: log.jsonl, row_tokens: 128, anchors_per_row: 8, eval_share: 0.2, cache_dir: cache}
drafter: {num_layers: 1, block_size: 4, target_layer_ids: [0, 1]}
train: {max_steps: 4, rows_per_step: 2, lr: 0.01, precision: fp32}
checkpoint: {every_steps: 2}
compile: {backend: none}
generate: {max_new_tokens: 6}
"""
IS_FIRST = (Path(ds_dflash.__file__).parent / "training/loop.py").exists()
STOP_IN_STEP_2 = f"""
import os, signal, time
from ds_dflash.training import {"loop" if IS_FIRST else "trainer"} as loop
def rate(train, step, steps, real=loop.learning_rate):
    if step == 2:
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(2)
    return real(train, step, steps)
loop.learning_rate = rate
"""


def lines():
    """A line for each request, some of them twice. The first release read only chats."""
    for boat in range(12):
        messages = []
        for turn in range(1 + boat % 3):
            messages.append({"role": "user", "content": f"q{boat}.{turn}"})
            reply = {"role": "assistant", "content": "abcdefghij"[turn : 5 + boat % 5]}
            choice = {"message": reply, "finish_reason": "length" if boat % 4 == 1 else "stop"}
            line = {"messages": [*messages, reply]} if IS_FIRST else {"messages": messages, "response": [choice]}
            yield from [json.dumps(line) + "\n"] * (2 if boat % 5 == 0 else 1)
            messages.append(reply)


def train(output, first=""):
    code = f"{first}\nfrom ds_dflash.train import main\nmain()"
    subprocess.run([sys.executable, "-c", code, "--config", "run.yaml", f"output_dir={output}"], check=True)


def main():
    shutil.copytree(sys.argv[1], "target")
    Path("log.jsonl").write_text("".join(lines()))
    Path("run.yaml").write_text(CONFIG)
    train("stopped", STOP_IN_STEP_2)
    train("whole")
    Path("whole/drafter/model.safetensors").rename("finished.safetensors")
    for leftover in ("target", "whole", "mlruns", "stopped/logs"):
        shutil.rmtree(leftover)
    Path("mlflow.db").unlink()


if __name__ == "__main__":
    main()
