"""What it costs to send the target's top-k probabilities, beside its final hidden state."""

import argparse
import tempfile
from pathlib import Path

import torch
from torch import Tensor
from transformers.utils import logging

from benchmarks.shapes import TARGETS, drafter_role, one_rank, target_role, write_run
from benchmarks.side_by_side import device_name, print_cells, print_header
from ds_dflash.compiler import Compiler
from ds_dflash.data.rows.row import candidates
from ds_dflash.device import pick_device
from ds_dflash.distributed.routing import Item, Task
from ds_dflash.drafter.batch import Batch
from ds_dflash.drafter.logits import FrozenHead, Logits
from ds_dflash.kernels.softmax import scaled_softmax
from ds_dflash.planning.timing import seconds


def probabilities(state: Tensor, head: FrozenHead, batch: Batch) -> None:
    """Compute the target's softmax at each scored slot, as a drafter with ``state`` would."""
    for source in batch.source.split([slots for _, slots in batch.chunks]):
        logits = Logits(head, state[source])
        scaled_softmax(logits.values, logits.lse, torch.ones_like(logits.lse), state.dtype)


def report(config: Path, overrides: list[str]) -> None:
    """Measure the run's first row. The target's last layers run either way, and are not timed."""
    run = one_rank(config, ["loss.kl=1", *overrides])
    device = pick_device()
    compiler = Compiler(run.config.compile.backend, device)
    target = target_role(run, device, compiler)
    drafter = drafter_role(run, device, compiler)
    stream = target.compute(Task(Item(0)), None, target.payload)
    assert stream is not None
    teacher = target.payload.teacher
    assert teacher is not None
    head = drafter.objective.head
    batch = drafter.batch(drafter.draws(Item(0))[0])
    state = torch.randn_like(stream, dtype=head.weight.dtype)
    target_ms = 1000 * seconds(lambda: target.stage.predict(stream, *teacher), device)
    drafter_ms = 1000 * seconds(lambda: probabilities(state, head, batch), device)
    kept = teacher.probs.cpu()[candidates(run.dataset.row(Item(0)))].sum(1).mean()
    top_k = teacher.ids.shape[1]
    top_k_mb = (teacher.ids.nbytes + teacher.probs.nbytes) / 1e6
    print(device_name())
    print_header(
        "What is sent", "MB a row", "Target, ms a row", "Drafter, ms a draw", "Probability kept"
    )
    print_cells(f"Top {top_k}", f"{top_k_mb:.1f}", f"{target_ms:.1f}", "", f"{kept:.1%}")
    print_cells("Final state", f"{state.nbytes / 1e6:.1f}", "", f"{drafter_ms:.1f}", "all")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--shape", choices=TARGETS, default="qwen3-8b")
    source.add_argument(
        "--config", type=Path, help="a real run, without which the probability kept means nothing"
    )
    parser.add_argument("overrides", nargs="*", metavar="section.key=value")
    args = parser.parse_args()
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        report(args.config or write_run(Path(folder), args.shape), args.overrides)


if __name__ == "__main__":
    main()
