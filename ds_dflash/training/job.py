"""One rank's way through the job: settle the run, load its role, warm up in turn, and run its loop."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ds_dflash.config.schema import RunConfig
from ds_dflash.drafter.card import serve_command
from ds_dflash.pipeline.compiler import Compiler
from ds_dflash.pipeline.flow import Endpoint, feed
from ds_dflash.pipeline.links import connect
from ds_dflash.pipeline.schedule import Schedule
from ds_dflash.pipeline.verdict import Outcome
from ds_dflash.pipeline.warmup import warm_up
from ds_dflash.training.checkpoint import INHERITED_LENGTH, Reader
from ds_dflash.training.drafter_role import DrafterRole
from ds_dflash.training.export import export
from ds_dflash.training.payload import Payload, new_payload, tap_slices, training_dtype
from ds_dflash.training.rank import Rank
from ds_dflash.training.resume import Checkpoints
from ds_dflash.training.setup import Setup
from ds_dflash.training.startup import Start, start
from ds_dflash.training.target_role import TargetRole

if TYPE_CHECKING:
    from ds_dflash.training.engine import Engine

_OWN_OUTPUT = 0.9
"""Greedy responses agree with the target on all but near-ties."""


def run(config: RunConfig, rank: Rank) -> Outcome | None:
    """Returns how the job ended on the lead, and None on the other ranks once their part is done."""
    begun = start(config, rank)
    setup, step = begun.setup, begun.done
    if step < setup.steps:
        rank.watchdog.waiting("connecting to the other ranks")
        links = connect(rank.world, setup.topology, rank.device)
        end = Endpoint(rank.world.rank, setup.topology, links, rank.device, rank.idle)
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
    target.serve(end, begun.setup.schedule(begun.done), rank.watchdog.working)


def _be_drafter(begun: Start, rank: Rank, end: Endpoint, compiler: Compiler) -> int:
    from ds_dflash.training.engine import Engine
    from ds_dflash.training.loop import Loop

    setup, schedule = begun.setup, begun.setup.schedule(begun.done)
    rank.starting("loading the drafter")
    target = None if setup.topology.pipelines else TargetRole(setup, 0, setup.checks_responses, rank.device, compiler)
    role = DrafterRole(setup, rank.device, compiler)
    engine = Engine(role.objective, setup.config, training_dtype(setup))
    figures = _resume(engine, begun) if begun.done else {}
    buffers = (
        [target.payload]
        if target
        else [new_payload(setup, rank.device) for _ in range(setup.config.topology.rows_ahead)]
    )
    _warm_up(begun, rank, [*([target.rehearse] if target else []), lambda: role.rehearse(buffers[0])])
    if setup.checks_responses:
        if target:
            _check_responses(target, rank, end)
        figures |= _report_agreement(begun, rank)
    payloads = target.feed(schedule.items(0, 1)) if target else _receive(setup, end, schedule, buffers)
    return Loop(rank, role, engine, begun.settings, figures).run(schedule, payloads)


def _resume(engine: "Engine", begun: Start) -> dict[str, float]:
    """Returns the checkpoint's figures that later ones must carry on."""
    saved = Reader(Checkpoints(begun.setup.config.output_dir).path(begun.done))
    engine.restore(saved)
    return {key: value for key, value in saved.manifest.metrics.items() if key == INHERITED_LENGTH}


def _receive(setup: Setup, end: Endpoint, schedule: Schedule, buffers: Sequence[Payload]) -> Iterator[Payload]:
    taps = tap_slices(setup.shape.target_layer_ids, setup.stage_layers())
    return feed(end, schedule, buffers, lambda payload, stage: payload.tensors(taps[stage], stage == len(taps) - 1))


def _warm_up(begun: Start, rank: Rank, rehearsals: Sequence[Callable[[], None]]) -> None:
    config = begun.setup.config

    def rehearse() -> None:
        for rehearsal in rehearsals:
            rehearsal()
        if rank.device.type == "cuda":
            torch.cuda.synchronize()
        rank.publish()

    def report(record: dict[str, Any]) -> None:
        seconds = record["finished"] - record["started"]
        rank.terminal.say(
            f"warm-up   rank {record['rank']} ({record['role']}): {seconds:.1f} s, "
            f"{record['graphs']} graphs, {record['cache_hits']} cache hits"
        )
        if rank.tracker:
            rank.tracker.log(begun.done, {f"warmup/rank_{record['rank']}_s": seconds})

    # Loading is over everywhere before the first turn, so that a turn has the machine to itself.
    rank.watchdog.waiting("waiting for the other ranks to load")
    rank.world.gather("loaded")
    records = warm_up(rank.world, rank.watchdog, begun.setup.topology.turns(config.warmup.order), rehearse, report)
    if rank.leads:
        (config.output_dir / "warmup.json").write_text(json.dumps(records, indent=1))
    rank.watchdog.can_save = True


def _check_responses(target: TargetRole, rank: Rank, end: Endpoint) -> None:
    rank.watchdog.working("comparing the data with the target's own choices")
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
        rank.tracker.log(begun.done, {"data/target_agreement": share})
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
