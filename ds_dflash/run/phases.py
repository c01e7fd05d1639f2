"""A rank's way through the job: prompts, responses, preparing, warm-up, training, export, proof."""

from ds_dflash.config.schema import RunConfig
from ds_dflash.distributed.topology import place
from ds_dflash.distributed.verdict import Outcome, Stopped
from ds_dflash.run.finish import finish
from ds_dflash.run.phase_timer import PhaseTimer
from ds_dflash.run.prompts import write_prompts
from ds_dflash.run.rank import Rank
from ds_dflash.run.responses import write_responses
from ds_dflash.run.startup import Startup, announce_run
from ds_dflash.run.train_phase import AFTER_TRAINING, train


def run_phases(config: RunConfig, rank: Rank, started: float | None = None) -> Outcome | None:
    """Run every phase. Returns the job's outcome on the lead, and None on the other ranks.

    ``started`` is the monotonic time from which start-up is counted.
    """
    try:
        outcome = _run(config, rank, started)
    except Stopped as stop:
        # Only the lead knows when all that was to be saved is on the disk.
        outcome = Outcome("stopped", str(stop)) if rank.is_lead else None
    return rank.files.await_upload(outcome) if outcome else None


def _run(config: RunConfig, rank: Rank, started: float | None) -> Outcome | None:
    with _phase_timer(config, rank, started) as timer:
        startup = Startup(config, rank)
        # No time should go into prompts and responses for ranks that cannot reach each other.
        rank.connect(place(config.topology, [member.node for member in rank.world.members]))
        if config.data.synthetic_prompts:
            write_prompts(config, rank, startup, timer)
        if config.prompt_files:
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
            steps_done = train(run, schedule, rank, timer)
        rank.state.stop_message = AFTER_TRAINING
        if not rank.is_lead:
            return None
        return finish(run, steps_done, rank, timer)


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
