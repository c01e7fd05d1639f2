"""One rank's way through the job: answer the prompts, settle the run, warm up in turn, train or serve, and conclude."""

from ds_dflash.config.schema import RunConfig
from ds_dflash.distributed.rank import Rank
from ds_dflash.distributed.schedule import Schedule
from ds_dflash.distributed.verdict import Outcome
from ds_dflash.distributed.warmup import warm_up
from ds_dflash.run.answering import answer_prompts
from ds_dflash.run.bill import Bill
from ds_dflash.run.ending import conclude
from ds_dflash.run.monitor import Monitor
from ds_dflash.run.startup import check_launch, open_run, settle
from ds_dflash.training.row_sources import LocalRows, RemoteRows
from ds_dflash.training.setup import Setup
from ds_dflash.training.target_role import TargetRole
from ds_dflash.training.trainer import Trainer

_OWN_OUTPUT = 0.9
"""Greedy responses agree with the target on all but near-ties."""


def run(config: RunConfig, rank: Rank, began: float | None = None) -> Outcome | None:
    """Returns how the job ended on the lead, and None on the other ranks once their part is done."""
    with Bill(rank, began) as bill:
        check_launch(config, rank)
        if config.data.prompts:
            answer_prompts(config, rank, bill)
        bill.enter("preparing")
        setup, schedule = settle(config, rank)
        bill.enter("start-up")
        if rank.leads:
            open_run(setup, schedule.done, rank)
        rank.waiting("waiting for rank 0 to open MLflow")
        rank.world.gather("tracked")
        step = schedule.done
        if schedule.remaining or schedule.evaluates_first:
            step = _play_roles(setup, schedule, rank, bill)
        rank.if_stopped = "Stopped after training. The same command does the rest."
        return conclude(setup, step, rank, bill) if rank.leads else None


def _play_roles(setup: Setup, schedule: Schedule, rank: Rank, bill: Bill) -> int:
    """Returns the steps that this rank knows to be done."""
    topology, roles, target, trainer = (
        setup.topology,
        setup.topology.roles(rank.world.rank),
        None,
        None,
    )
    rank.starting("connecting to the other ranks", limit=None)
    end = rank.connect(topology)
    if "target" in roles:
        rank.starting("loading the target")
        pipeline, stage = topology.stage_of(rank.world.rank)
        target = TargetRole(
            setup, stage, setup.checks_responses and pipeline == 0, rank.device, rank.compiler
        )
    if "drafter" in roles:
        rank.starting("loading the drafter")
        rows = LocalRows(target, rank) if target else RemoteRows(setup, schedule, end, rank)
        trainer = Trainer(setup, rank, rows, schedule)

    rehearsals = [role.rehearse for role in (target, trainer) if role]
    bill.enter("warm-up")
    warm_up(rank, topology.turns(setup.config.warmup.order), rehearsals, schedule.done)
    rank.can_save = True
    if setup.checks_responses:
        rank.starting("comparing the data with the target's own choices", "failure.timeout_s")
        if target and target.checks and (share := target.agreement(end)) is not None:
            rank.world.put("agreement", share)
        if trainer:
            trainer.figures |= _report_agreement(rank, schedule.done)

    bill.enter("training")
    if trainer:
        rank.announce("done; training")
        trainer.train(Monitor(setup, rank, schedule.done).report)
    elif target:
        target.serve(end, schedule, rank.working, rank.meet_to_evaluate)
    return trainer.steps_done if trainer else schedule.done


def _report_agreement(rank: Rank, step: int) -> dict[str, float]:
    rank.waiting("waiting for the target to check the data")
    share = rank.world.get("agreement")
    if share < _OWN_OUTPUT:
        rank.terminal.say(
            f"warning: only {share:.0%} of the response tokens are the target's greedy choice, so the logged accepted "
            "length is not what serving will get. That is expected of responses sampled from the target. If another "
            "author wrote them, have the target do so with `ds-dflash generate`."
        )
    rank.log(step, {"data/target_agreement": share})
    return {"data/target_agreement": share}
