"""One rank's way through the job: responses, preparing, warm-up, training, export and proof."""

from functools import partial

from ds_dflash.config.schema import RunConfig
from ds_dflash.distributed.flow import Endpoint
from ds_dflash.distributed.schedule import Schedule
from ds_dflash.distributed.verdict import Outcome
from ds_dflash.run.finish import finish
from ds_dflash.run.monitor import Monitor
from ds_dflash.run.phase_timer import PhaseTimer
from ds_dflash.run.rank import Rank
from ds_dflash.run.resolve import Run
from ds_dflash.run.responses import write_responses
from ds_dflash.run.startup import Startup, announce_run
from ds_dflash.run.warmup import warm_up
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.checkpoints.saver import Saver
from ds_dflash.training.drafter_role import DrafterRole
from ds_dflash.training.features import FeatureSource, LocalFeatures, RemoteFeatures
from ds_dflash.training.target_role import TargetRole
from ds_dflash.training.trainer import Trainer

_MIN_AGREEMENT = 0.9
"""The user is warned if a smaller share of the response tokens are the target's greedy choice.

The target's own greedy responses agree with it on all but near-ties.
"""


def run_phases(config: RunConfig, rank: Rank, started: float | None = None) -> Outcome | None:
    """Run every phase. Returns the job's outcome on the lead, and None on the other ranks.

    ``started`` is the monotonic time from which start-up is counted.
    """
    with _phase_timer(config, rank, started) as timer:
        startup = Startup(config, rank)
        if config.data.prompts:
            write_responses(config, rank, startup, timer)

        timer.enter("preparing")
        run, schedule = startup.resolve()

        timer.enter("start-up")
        if rank.is_lead:
            announce_run(run, schedule.done, rank)
        rank.state.waiting("waiting for rank 0 to open MLflow")
        rank.world.gather("tracked")  # a barrier

        steps_done = schedule.done
        if schedule.remaining or schedule.evaluates_first:
            steps_done = _train(run, schedule, rank, timer)
        rank.state.stop_message = "Stopped after training. The same command does the rest."
        return finish(run, steps_done, rank, timer) if rank.is_lead else None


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
    saver = Saver(checkpoints, run.config.checkpoint.keep, run.topology.drafters, rank.state)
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


def _phase_timer(config: RunConfig, rank: Rank, started: float | None) -> PhaseTimer:
    members = rank.world.members
    gpus = len({member.node for member in members}) if config.topology.share_gpu else len(members)
    return PhaseTimer(
        config.folder,
        gpus if rank.device.type == "cuda" else 0,
        started,
        writes=rank.is_lead,
        run_is_open=lambda: rank.tracking.is_open,
    )


def _train(run: Run, schedule: Schedule, rank: Rank, timer: PhaseTimer) -> int:
    """Load this rank's roles, warm up and train. Returns the steps that it knows to be done."""
    roles = run.topology.roles(rank.world.rank)
    rank.starting("connecting to the other ranks", None)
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

    timer.enter("warm-up")
    # Loading ends everywhere before the first turn, so that a turn has the machine to itself.
    rank.starting("waiting for the other ranks to load", None)
    rank.world.gather("loaded")  # a barrier
    turns = run.topology.turns(run.config.warmup.order)
    compiles = [role.warm_up for role in (target, trainer) if role]
    log = partial(rank.tracking.log, schedule.done)
    warm_up(turns, compiles, rank.state, rank.device, rank.terminal, log, run.config.folder.warmup)
    rank.state.can_save = True
    if run.resolved.checks_responses:
        _check_responses(run, target, trainer, endpoint, rank)

    timer.enter("training")
    if trainer:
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
        trainer.train(monitor.report)
        return trainer.steps_done
    assert target is not None
    target.serve(endpoint, schedule, rank.state.working, rank.state.evaluation_barrier)
    return schedule.done


def _check_responses(
    run: Run, target: TargetRole | None, trainer: Trainer | None, endpoint: Endpoint, rank: Rank
) -> None:
    """Warn if the responses are not what the target itself would write."""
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
