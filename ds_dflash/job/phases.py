"""One rank's way through the job: settle the run, load its role, warm up in turn, and run its loop."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ds_dflash.config.schema import RunConfig
from ds_dflash.drafter.export.card import serve_command
from ds_dflash.job.startup import Start, start
from ds_dflash.pipeline.compiler import Compiler
from ds_dflash.pipeline.flow import Endpoint, Flow, Place
from ds_dflash.pipeline.rank import Rank
from ds_dflash.pipeline.schedule import Item
from ds_dflash.pipeline.verdict import Outcome
from ds_dflash.pipeline.warmup import warm_up
from ds_dflash.training.checkpoints.history import Checkpoints
from ds_dflash.training.checkpoints.saver import Saver
from ds_dflash.training.checkpoints.storage import INHERITED_LENGTH, Reader
from ds_dflash.training.checkpoints.to_drafter import export
from ds_dflash.training.drafter_role import DrafterRole
from ds_dflash.training.payload import Payload, new_payload, training_dtype
from ds_dflash.training.setup import Setup
from ds_dflash.training.target_role import TargetRole

if TYPE_CHECKING:
    from ds_dflash.training.zero_engine import ZeroEngine

_OWN_OUTPUT = 0.9
"""Greedy responses agree with the target on all but near-ties."""
_CHECKING = "comparing the data with the target's own choices"


def run(config: RunConfig, rank: Rank) -> Outcome | None:
    """Returns how the job ended on the lead, and None on the other ranks once their part is done."""
    begun = start(config, rank)
    setup, step = begun.setup, begun.schedule.done
    if begun.schedule.remaining or begun.schedule.evaluates_first:
        end = Endpoint(rank.world.rank, setup.topology, rank.connect(setup.topology), rank.idle)
        compiler = Compiler(config.compile.backend, rank.device, config.compile_cache)
        if rank.watchdog.role == "target":
            _be_target(begun, rank, end, compiler)
        else:
            step = _be_drafter(begun, rank, end, compiler)
    return _conclude(setup, step, rank) if rank.leads else None


def _be_target(begun: Start, rank: Rank, end: Endpoint, compiler: Compiler) -> None:
    pipeline, stage = end.topology.stage_of(end.rank)
    checks = begun.setup.checks_responses and pipeline == 0
    rank.starting("loading the target")
    target = TargetRole(begun.setup, stage, checks, rank.device, compiler)
    _warm_up(begun, rank, [target.rehearse])
    if checks:
        _check_responses(target, rank, end)
    target.serve(end, begun.schedule, rank.watchdog.working, rank.meet_to_evaluate)


def _be_drafter(begun: Start, rank: Rank, end: Endpoint, compiler: Compiler) -> int:
    from ds_dflash.training.trainer import Loop
    from ds_dflash.training.zero_engine import ZeroEngine

    setup, schedule, drafters = begun.setup, begun.schedule, end.topology.drafters
    target, checks = None, setup.checks_responses and rank.leads
    if not setup.topology.pipelines:
        rank.starting("loading the target")
        target = TargetRole(setup, 0, checks, rank.device, compiler)
    rank.starting("loading the drafter")
    role = DrafterRole(setup, rank.device, compiler)
    engine = ZeroEngine(role.objective, setup.config, training_dtype(setup))
    figures = _resume(engine, begun, rank) if schedule.done else {}
    saver = Saver(setup, rank, engine.state())
    rank.rescue = saver.rescue
    buffers = (
        [target.payload]
        if target
        else [new_payload(setup, rank.device) for _ in range(setup.config.topology.rows_ahead)]
    )
    _warm_up(begun, rank, [*([target.rehearse] if target else []), lambda: role.rehearse(buffers[0])])
    if setup.checks_responses:
        rank.announce(_CHECKING)
        if target and checks:
            _check_responses(target, rank, end)
        figures |= _report_agreement(begun, rank)
    items = schedule.items(drafters.index(end.rank), len(drafters))
    payloads = target.feed(items, rank.watchdog.working) if target else _receive(end, items, buffers)
    rank.announce("done; training")
    return Loop(rank, role, engine, saver, begun.settings, figures).run(schedule, payloads)


def _resume(engine: "ZeroEngine", begun: Start, rank: Rank) -> dict[str, float]:
    """Returns the checkpoint's figures that later ones must carry on."""
    rank.starting("loading the checkpoint")
    saved = Reader(Checkpoints(begun.setup.config.output_dir).path(begun.schedule.done))
    engine.restore(saved)
    return {key: value for key, value in saved.manifest.metrics.items() if key == INHERITED_LENGTH}


def _receive(end: Endpoint, items: Iterator[Item], buffers: Sequence[Payload]) -> Iterator[Payload]:
    return (payload for _, payload in Flow(end, items, [Place(each, incoming=each.tensors()) for each in buffers]))


def _warm_up(begun: Start, rank: Rank, rehearsals: Sequence[Callable[[], None]]) -> None:
    config = begun.setup.config

    def rehearse() -> None:
        for rehearsal in rehearsals:
            rehearsal()
        if rank.device.type == "cuda":
            torch.cuda.synchronize()
        rank.publish()

    def announce(turn: Sequence[int]) -> None:
        rank.announce(f"warming up rank{'s' * (len(turn) > 1)} {', '.join(map(str, turn))}")

    def report(record: dict[str, Any]) -> None:
        seconds = record["finished"] - record["started"]
        rank.terminal.say(
            f"warm-up   rank {record['rank']} ({record['role']}): {seconds:.1f} s, "
            f"{record['graphs']} graphs, {record['cache_hits']} cache hits"
        )
        if rank.tracker:
            rank.tracker.log(begun.schedule.done, {f"warmup/rank_{record['rank']}_s": seconds})

    # Loading is over everywhere before the first turn, so that a turn has the machine to itself.
    rank.awaiting("waiting for the other ranks to load")
    rank.world.gather("loaded")
    turns = begun.setup.topology.turns(config.warmup.order)
    records = warm_up(rank.world, rank.watchdog, turns, rehearse, announce, report)
    if rank.leads:
        (config.output_dir / "warmup.json").write_text(json.dumps(records, indent=1))
    rank.watchdog.can_save = True


def _check_responses(target: TargetRole, rank: Rank, end: Endpoint) -> None:
    rank.watchdog.working(_CHECKING)
    if (share := target.agreement(end)) is not None:
        rank.world.put("agreement", share)


def _report_agreement(begun: Start, rank: Rank) -> dict[str, float]:
    rank.watchdog.waiting("waiting for the target to check the data")
    share = rank.world.get("agreement")
    if share < _OWN_OUTPUT:
        rank.terminal.say(
            f"warning: only {share:.0%} of the response tokens are the target's greedy choice, so the logged accepted "
            "length is not what serving will get. That is expected of responses sampled from the target. If another "
            "author wrote them, have the target do so with `ds-dflash generate`."
        )
    if rank.tracker:
        rank.tracker.log(begun.schedule.done, {"data/target_agreement": share})
    return {"data/target_agreement": share}


def _conclude(setup: Setup, step: int, rank: Rank) -> Outcome:
    config = setup.config
    checkpoint, folder = Checkpoints(config.output_dir).path(step), config.output_dir / "drafter"
    if step < setup.steps:
        saved = f", saved in {checkpoint}" if step else ""
        return Outcome("stopped", f"Stopped after step {step} of {setup.steps}{saved}. The same command resumes.")
    rank.watchdog.working("exporting the drafter")
    export(checkpoint, folder)
    command = serve_command(setup.shape, config.target.model, folder)
    return Outcome(
        "finished", f"The drafter is in {folder}. Its README.md has each engine's command; for vLLM:\n  {command}"
    )
