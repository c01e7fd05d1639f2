"""What it costs to send the teacher's signal as top-k probabilities, and what it would cost as the final state."""

import argparse
import tempfile
from pathlib import Path

import torch
from torch import Tensor
from transformers.utils import logging

from benchmarks.shapes import TARGETS, drafter_role, one_rank, target_role, write_run
from benchmarks.side_by_side import device_name
from ds_dflash.compiler import Compiler
from ds_dflash.data.rows.row import candidates
from ds_dflash.device import pick_device
from ds_dflash.distributed.schedule import Item
from ds_dflash.drafter.batch import Batch
from ds_dflash.drafter.logits import FrozenHead, Logits
from ds_dflash.kernels.softmax import scaled_softmax
from ds_dflash.planning.timing import seconds


def probabilities(state: Tensor, head: FrozenHead, batch: Batch) -> None:
    """The least that a drafter would do with the final state: the target's softmax at each scored slot."""
    for source in batch.source.split([slots for _, slots in batch.chunks]):
        logits = Logits(head, state[source])
        scaled_softmax(logits.values, logits.lse, torch.ones_like(logits.lse), state.dtype)


def report(config: Path, overrides: list[str]) -> str:
    """For the run's first row. The target's last layers run either way, and are not in the times."""
    run, device = one_rank(config, ["loss.kl=1", *overrides]), pick_device()
    compiler = Compiler(run.config.compile.backend, device)
    target, drafter = (
        target_role(run, device, compiler),
        drafter_role(run, device, compiler),
    )
    stream, teacher = target.compute(Item(0), None, target.payload), target.payload.teacher
    assert teacher is not None
    head, batch = drafter.objective.head, drafter.batch(drafter.draws(Item(0))[0])
    state = torch.randn_like(stream, dtype=head.weight.dtype)
    on_target = seconds(lambda: target.stage.predict(stream, *teacher), device)
    on_drafter = seconds(lambda: probabilities(state, head, batch), device)
    held = teacher.probs.cpu()[candidates(run.dataset.row(Item(0)))].sum(1).mean()
    lines = [
        device_name(),
        "| What travels | MB a row | Target, ms a row | Drafter, ms a draw | Probability kept |",
        "|---|---|---|---|---|",
        f"| Top {teacher.ids.shape[1]} | {(teacher.ids.nbytes + teacher.probs.nbytes) / 1e6:.1f} "
        f"| {1000 * on_target:.1f} | | {held:.1%} |",
        f"| Final state | {state.nbytes / 1e6:.1f} | | {1000 * on_drafter:.1f} | all |",
    ]
    return "\n".join(lines)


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
        print(report(args.config or write_run(Path(folder), args.shape), args.overrides))


if __name__ == "__main__":
    main()
