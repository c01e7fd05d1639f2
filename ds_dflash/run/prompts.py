"""The phase of ``data.synthetic_prompts``, in which every rank has the target write prompts."""

from ds_dflash.config.schema import RunConfig
from ds_dflash.generation.synthetic.job import PromptJob
from ds_dflash.run.phase_timer import PhaseTimer
from ds_dflash.run.rank import Rank
from ds_dflash.run.startup import Startup
from ds_dflash.target.model import Target
from ds_dflash.training.checkpoints.folder import Checkpoints


def write_prompts(config: RunConfig, rank: Rank, startup: Startup, timer: PhaseTimer) -> None:
    """Have the target write prompts.jsonl, unless that is complete. It is a collective.

    Afterwards every host sees the file, and no rank holds the target.
    """
    world = rank.world
    if rank.is_lead:
        world.put("has prompts", _check(config, rank, startup))
    rank.state.waiting("waiting for rank 0 to check the config")
    if world.get("has prompts"):
        return
    timer.enter("prompts")
    rank.state.stop_message = (
        "Stopped before training began. Finished prompts are kept, and the same command resumes."
    )
    rank.state.working("loading the target to write prompts", "failure.startup_timeout_s")
    rank.files.writes_prompts = True
    summary = _job(config, rank).write(lambda: rank.state.working("writing prompts"))
    rank.release()
    rank.state.waiting("waiting for the other ranks to write their prompts")
    summaries = list(filter(None, world.gather("prompts written", summary)))
    rank.files.writes_prompts = False
    if summaries:
        # Hosts that share no folder have each written the file, and the lead's is the one to stay.
        rank.terminal.say(summaries[0])
    looking = "looking for the prompts in output_dir, which all hosts must share"
    rank.await_files(looking, lambda: not config.has_unwritten_prompts)
    timer.enter("start-up")


def _check(config: RunConfig, rank: Rank, startup: Startup) -> bool:
    """On the lead: say whether the prompts are complete, and if not, check the whole run."""
    rank.starting("looking for the written prompts")
    job = _job(config, rank)
    is_complete = job.is_complete()
    job.restrict_permissions()
    if not is_complete:
        # No time should go into prompts for a run that cannot train.
        rank.starting("checking the config and reading the data")
        startup.preflight(has_responses=False)
    return is_complete


def _job(config: RunConfig, rank: Rank) -> PromptJob:
    checkpoint = Checkpoints(config.folder).settings()
    target = Target(config.target)
    return PromptJob(config, target, checkpoint, rank.world.launch, rank.terminal, rank.device)
