"""One rank's part in training: it loads its roles, warms up, and trains or serves states."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from ds_dflash.distributed.flow import Endpoint
from ds_dflash.distributed.schedule import Schedule
from ds_dflash.run.monitor import Monitor
from ds_dflash.run.phase_timer import PhaseTimer
from ds_dflash.run.rank import Rank
from ds_dflash.run.resolve import Run
from ds_dflash.run.warmup import warm_up
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.checkpoints.saver import Saver
from ds_dflash.training.drafter_role import DrafterRole
from ds_dflash.training.features import FeatureSource, LocalFeatures, RemoteFeatures
from ds_dflash.training.target_role import TargetRole
from ds_dflash.training.trainer import Trainer

AFTER_TRAINING = "Stopped after training. The same command does the rest."
_MIN_AGREEMENT = 0.9
"""The user is warned if a smaller share of the response tokens are the target's greedy choice.

The target's own greedy responses agree with it on all but near-ties.
"""


class Roles(NamedTuple):
    """What a rank has loaded to train with. It has a target, a trainer or both."""

    endpoint: Endpoint
    target: TargetRole | None
    trainer: Trainer | None

    def serve_states(self, schedule: Schedule, rank: Rank) -> None:
        """The part of a rank that has no trainer."""
        assert self.target is not None
        state = rank.state
        self.target.serve(self.endpoint, schedule, state.working, state.evaluation_barrier)


def train(run: Run, schedule: Schedule, rank: Rank, timer: PhaseTimer) -> int:
    """Load this rank's roles, warm up and train. Returns the steps that it knows to be done."""
    roles = load_roles(run, schedule, rank)
    rank.tracking.log(schedule.done, rank.link_report.metrics())

    timer.enter("warm-up")
    warm_up_roles(run, roles, rank, partial(rank.tracking.log, schedule.done))
    rank.state.can_save = True
    if run.resolved.checks_responses:
        _check_responses(run, roles, rank)

    timer.enter("training")
    if roles.trainer is None:
        roles.serve_states(schedule, rank)
        return schedule.done
    rank.announce("done; training")
    monitor = Monitor(
        run.resolved,
        run.topology,
        run.stats.rows,
        schedule.done,
        rank.state,
        rank.terminal,
        rank.tracking,
    )
    roles.trainer.train(monitor.report)
    if rank.is_lead and roles.trainer.steps_done == schedule.steps:
        # All is on the disk, and a resume exports again, so a stop need not wait for the export.
        rank.state.stop_message = AFTER_TRAINING
        rank.state.can_save = False
    return roles.trainer.steps_done


def load_roles(run: Run, schedule: Schedule, rank: Rank) -> Roles:
    """Connect to the other ranks, and load this one's models. It is a collective."""
    roles = run.topology.roles(rank.world.rank)
    endpoint = rank.connect(run.topology)
    target = None
    trainer = None
    if "target" in roles:
        rank.starting("loading the target")
        pipeline, _ = run.topology.stage_of(rank.world.rank)
        target = load_target_role(run, rank, run.resolved.checks_responses and pipeline == 0)
    if "drafter" in roles:
        rank.starting("loading the drafter")
        features: FeatureSource
        if target:
            features = LocalFeatures(target, rank.state)
        else:
            features = RemoteFeatures(run.resolved, schedule, endpoint, rank.device)
        trainer = load_trainer(run, rank, features, schedule)
    return Roles(endpoint, target, trainer)


def warm_up_roles(
    run: Run, roles: Roles, rank: Rank, log: Callable[[Mapping[str, float]], None]
) -> None:
    """Compile in this rank's turn. It is a collective, after which compiling is forbidden."""
    # Loading ends everywhere before the first turn, so that a turn has the machine to itself.
    rank.starting("waiting for the other ranks to load", None)
    rank.world.gather("loaded")  # a barrier
    turns = run.topology.turns(run.config.warmup.order)
    compiles = [role.warm_up for role in (roles.target, roles.trainer) if role]
    warm_up(turns, compiles, rank.state, rank.device, rank.terminal, log, run.config.folder.warmup)


def load_target_role(run: Run, rank: Rank, checks_responses: bool = False) -> TargetRole:
    """This rank's stage of the target.

    With ``checks_responses``, it is loaded to compare the data with the target's greedy choices
    too.
    """
    _, stage = run.topology.stage_of(rank.world.rank)
    layers = run.stage_layers[stage]
    return TargetRole(
        run.resolved,
        run.target,
        run.dataset.row,
        layers,
        rank.device,
        rank.compiler,
        checks_responses,
        run.dataset,
    )


def load_trainer(run: Run, rank: Rank, features: FeatureSource, schedule: Schedule) -> Trainer:
    """This rank's share of the drafter. It is a collective of the drafter ranks."""
    role = DrafterRole(run.resolved, run.target, run.dataset.row, rank.device, rank.compiler)
    checkpoints = Checkpoints(run.config.folder)
    keep = run.config.checkpoint.keep
    saver = Saver(checkpoints, keep, run.topology.drafters, rank.state, rank.files.deliver)
    run_fields = {
        "settings": run.checkpoint_settings,
        "family": run.target.facts.model_type,
        "adapter_base": run.target.facts.adapter_base,
    }
    held_out_share = run.dataset.held_out.validation_share
    trainer = Trainer(
        role, features, schedule, saver, rank.state, rank.terminal.warn, run_fields, held_out_share
    )
    rank.on_failure = partial(saver.rescue, say=rank.terminal.say)
    rank.on_release = trainer.close
    return trainer


def _check_responses(run: Run, roles: Roles, rank: Rank) -> None:
    """Warn if the responses are not what the target itself would write."""
    endpoint, target, trainer = roles
    rank.starting("comparing the data with the target's own choices", "failure.timeout_s")
    if target and target.checks_responses:
        measured = target.greedy_agreement(endpoint, rank.state.working)
        if measured is not None:
            rank.world.put("agreement", measured)
    if trainer is None:
        return
    rank.state.waiting("waiting for the target to check the data")
    agreement = rank.world.get("agreement")
    finding = f"{agreement:.0%} of the response tokens are the target's greedy choice"
    advice = "If another author wrote them, have the target do so with `ds-dflash generate`."
    if not run.resolved.sampling.temperature:
        if agreement < _MIN_AGREEMENT:
            rank.terminal.warn(
                f"only {finding}, though this run takes it to be served greedily. If the responses "
                f"were sampled, set generate.temperature. {advice}"
            )
    elif run.config.data.train:
        # No share tells sampled responses from another author's, so this is no warning.
        rank.terminal.say(f"data      {finding}. Sampled responses stay below 100%. {advice}")
    metrics = {"data/target_agreement": agreement}
    rank.tracking.log(trainer.steps_done, metrics)
    trainer.card_metrics |= metrics
