"""Serve drafters for tiny vision-language targets in vLLM, and compare its accepted length with our decoder's.

    python -m tests.stress.vllm_images [FAMILY:VARIANT ...] [--out DIR]

`vllm` must be on the PATH. Mistral 3 needs torchvision.
Each drafter is trained on three CPU ranks, with its target in two stages.
"""

import argparse
import contextlib
import json
import os
import random
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx2
import yaml

import ds_dflash
from ds_dflash.exports.engines import serve_command
from ds_dflash.exports.files import read_shape
from ds_dflash.run.through_launcher import free_port
from tests import tiny_vision
from tests.jobs import CPU_ONLY
from tests.launches import launch

STEPS = {
    "qwen3_vl:dflash": 100,
    "qwen3_vl:dflash2": 50,
    "qwen3_vl:dspark": 100,
    "qwen3_vl:lilicorr": 70,
    "mistral3:dflash2": 30,
    "gemma4:dflash2": 50,
}
"""Each case trains until its drafter is often right, and not always, which would give 7.75."""
TOLERANCE = 0.02
RESPONSE_TOKENS = 32
# vLLM's kernels take no narrower heads than 32.
_CHANGES = {
    "qwen3_vl": {
        "head_dim": 32,
        "rope_parameters": {"rope_theta": 100.0, "mrope_section": [6, 5, 5], "mrope_interleaved": True},
    },
    # On a CPU, vLLM lets no image attend both ways.
    "gemma4": {"head_dim": 32, "global_head_dim": 32, "use_bidirectional_attention": None},
    # A narrower one answers with one token, again and again.
    "mistral3": {"head_dim": 32, "hidden_size": 64},
}
_SERVER_FLAGS = (
    "--dtype float32 --enforce-eager --max-model-len 512 --max-num-seqs 8 --kv-cache-memory-bytes 200000000 "
    """--limit-mm-per-prompt '{"image": 2, "video": 0, "audio": 0}' --per-request-spec-decode-metrics summary"""
)


def write_prompts(folder: Path, count: int, widest: int) -> Path:
    """With none, one or two images of different sizes."""
    rng = random.Random(0)
    path = folder / "prompts.jsonl"
    with path.open("w") as file:
        for number in range(count):
            sizes = [(rng.choice((24, 40, widest)), rng.choice((24, 32))) for _ in range(number % 3)]
            images = [tiny_vision.picture(*size, rng.randrange(10**6)) for size in sizes]
            print(json.dumps({"prompt": f"What is {rng.randrange(10**4)}?", "images": images}), file=file)
    return path


def train(folder: Path, target: Path, prompts: Path, variant: str, steps: int) -> Path:
    """The drafter half memorises the responses, as a random target has nothing else to teach."""
    drafter = {"variant": variant, "num_layers": 2, "block_size": 8, "target_layer_ids": [0, 1, 2]}
    if variant == "lilicorr":
        drafter |= {"lilicorr_hidden_size": 64, "lilicorr_factor_dim": 32, "lilicorr_num_heads": 2}
    config = {
        "target": {"model": str(target)},
        "data": {"prompts": str(prompts), "row_tokens": 1024, "anchors_per_row": 256, "eval_share": 0},
        "generate": {"max_new_tokens": RESPONSE_TOKENS, "temperature": 0, "stop_loops": False},
        "drafter": drafter,
        "topology": {"target_ranks": 2, "target_stages": 2},
        "train": {"max_steps": steps, "rows_per_step": 1, "precision": "fp32"},
        "proof": {"max_prompts": 0},
        "compile": {"backend": "none"},
        "mlflow": {"tracking_uri": f"sqlite:///{folder}/mlflow.db"},
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(config))
    return launch(folder / "run.yaml", folder / "run", [], ranks=3) / "drafter"


@contextlib.contextmanager
def served(target: Path, drafter: Path, log: Path) -> Iterator[str]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = serve_command(read_shape(str(drafter)), str(target), drafter)
    words = shlex.split(f"{command} {_SERVER_FLAGS} --host 127.0.0.1 --port {port}")
    with log.open("w") as file:
        server = subprocess.Popen(words, stdout=file, stderr=file, process_group=0)
    try:
        while not _is_ready(url):
            assert server.poll() is None, log.read_text()[-4000:]
            time.sleep(0.5)
        yield f"{url}/v1"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _is_ready(url: str) -> bool:
    with contextlib.suppress(httpx2.TransportError):
        return httpx2.get(f"{url}/health", trust_env=False).is_success
    return False


def agrees(case: str, folder: Path) -> bool:
    family, variant = case.split(":")
    folder.mkdir(parents=True, exist_ok=True)
    target = tiny_vision.save_target(folder / "target", family, **_CHANGES[family])
    # Mistral's processor would shrink a wider one. torchvision does that unlike Pillow, which can change a
    # response, and the drafter knows only ours.
    prompts = write_prompts(folder, 36, widest=48 if family == "mistral3" else 56)
    drafter = train(folder, target, prompts, variant, STEPS[case])
    options = {"target": str(target), "drafter": str(drafter), "prompts": str(prompts), "device": "cpu"}
    options |= {"max_new_tokens": RESPONSE_TOKENS, "temperature": 0, "batch_size": 6}
    ours = ds_dflash.evaluate(**options)
    with served(target, drafter, folder / "vllm.log") as url:
        theirs = ds_dflash.evaluate(endpoint=url, **options)
    kinds = ("with images", "without images")
    pairs = [[report.by_images[kind]["accepted_length"] for report in (theirs, ours)] for kind in kinds]
    cells = [f"{kind} {there:.3f} / {here:.3f}" for kind, (there, here) in zip(kinds, pairs, strict=True)]
    print(f"{case}, in vLLM and here: {', '.join(cells)}; causes: {theirs.causes}", flush=True)
    # A drafter that is always wrong, or always right, would hide a difference.
    return not theirs.causes and all(1.3 < here < 7 and abs(there / here - 1) <= TOLERANCE for there, here in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(STEPS), help=f"some of {', '.join(STEPS)}")
    parser.add_argument("--out", type=Path, help="keeps the runs and the servers' logs")
    args = parser.parse_args()
    os.environ.update(CPU_ONLY)
    with tempfile.TemporaryDirectory() as scratch:
        out = (args.out or Path(scratch)).absolute()
        failed = [case for case in args.cases if not agrees(case, out / case.replace(":", "-"))]
    assert not failed, failed


if __name__ == "__main__":
    main()
