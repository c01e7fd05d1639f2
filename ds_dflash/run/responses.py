"""The job's first phase: every rank has the target answer its share of the prompts."""

import torch

from ds_dflash.config.schema import RunConfig
from ds_dflash.distributed.launch import Launch
from ds_dflash.generation.first_drafter import AutoGenerator, FirstDrafterFolder
from ds_dflash.generation.generator import Generator
from ds_dflash.generation.job import open_jobs
from ds_dflash.generation.limits import with_run_limits
from ds_dflash.generation.sampling import announce_sampling, run_sampling
from ds_dflash.planning.data_stats import DataStats
from ds_dflash.run.first_drafter import FirstDrafter
from ds_dflash.run.phase_timer import PhaseTimer
from ds_dflash.run.rank import Rank
from ds_dflash.run.startup import Startup
from ds_dflash.target.model import Target
from ds_dflash.tracking.tracker import last_settings
from ds_dflash.training.checkpoints.folder import Checkpoints


def write_responses(config: RunConfig, rank: Rank, startup: Startup, timer: PhaseTimer) -> None:
    """Have the target answer the prompts that have no responses yet. It is a collective.

    Afterwards every host sees the responses, and no rank holds the target.
    """
    world = rank.world
    if rank.is_lead:
        world.put("unanswered", bool(config.unanswered))
    rank.state.waiting("waiting for rank 0 to look for responses")
    if world.get("unanswered"):
        stats = None
        if rank.is_lead:
            # No hour should go into responses for a run that cannot train.
            rank.starting("checking the config and reading the prompts")
            stats = startup.preflight(has_responses=False).run.stats
            _open_tracking(config, rank)
        rank.state.waiting("waiting for rank 0 to check the config")
        world.gather("checked")  # a barrier
        timer.enter("responses")
        rank.state.stop_message = (
            "Stopped before training began. "
            "Finished responses are kept, and the same command resumes."
        )
        _generate(config, rank, startup, timer, stats)
        rank.free_memory()
        if rank.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(rank.device)
    elif rank.is_lead:
        _check_and_complete(config, rank)
    if rank.is_lead:
        FirstDrafterFolder(config.folder).remove_training_files()
    rank.state.waiting("waiting for rank 0 to write the responses")
    world.gather("written")  # a barrier
    looking = "looking for the responses in output_dir, which all hosts must share"
    rank.await_files(looking, lambda: not config.unanswered)


def _open_tracking(config: RunConfig, rank: Rank) -> None:
    """Open the MLflow run before responses are written, and say what an earlier launch left."""
    if Checkpoints(config.folder).steps():
        rank.terminal.warn(
            "output_dir has checkpoints but lacks their responses. They resume only if these come "
            "out the same again; put the files back if you have them."
        )
    elif last_settings(config.folder):
        earlier_folder = rank.tracking.start_new_run()
        rank.terminal.say(
            "The last launch had other responses and left no checkpoint. "
            f"Its metrics are in {earlier_folder}."
        )
    rank.tracking.open()


def _generate(
    config: RunConfig, rank: Rank, startup: Startup, timer: PhaseTimer, stats: DataStats | None
) -> None:
    """Answer the prompts. Only the lead has the ``stats`` that are expected of the data."""
    rank.starting("reading the prompts")
    saved_settings = Checkpoints(config.folder).settings()
    target = Target(config.target)
    config = with_run_limits(config, target, saved_settings)
    served = run_sampling(config, target, saved_settings)
    generator = AutoGenerator(
        config, target, served.sampling, rank.world.launch, rank.terminal, rank.device
    )
    announce_sampling(served, rank.terminal)
    # These are ``GenerationJob``s, one for each source of prompts, and not jobs of ranks.
    jobs = open_jobs(generator, saved_settings)
    rank.state.waiting("waiting for the other ranks to read the prompts")
    # Rank 0 would take another host's log for one whose record of the settings is lost.
    rank.world.gather("journals opened")  # a barrier
    rest = FirstDrafter(generator, target, jobs, rank, startup, timer).run(stats)
    share_tokens = sum(job.tokens for job in jobs)
    share_seconds = sum(job.seconds for job in jobs)
    for job in jobs:
        rank.state.working("loading the target to write responses", "failure.startup_timeout_s")
        job.answer(lambda: rank.state.working("writing responses"), rest.get(job))
    rank.state.waiting("waiting for the other ranks to write their responses")
    rank.files.send_logs()
    tokens_and_seconds = [sum(job.tokens for job in jobs), sum(job.seconds for job in jobs)]
    by_rank = rank.world.gather("answered", tokens_and_seconds)
    if not rank.is_lead:
        return
    rank.state.working("joining the responses", "failure.startup_timeout_s")
    for job in jobs:
        summary = job.finish(all_have_answered=True)
        if summary:
            rank.terminal.say(summary)
    all_tokens = sum(tokens for tokens, _ in by_rank)
    longest = max(seconds for _, seconds in by_rank)
    if all_tokens:
        rate = all_tokens / longest
        rank.tracking.log(0, {"responses/tokens_per_s": rate})
        rank.terminal.say(f"The responses took {longest:,.1f} s, at {rate:,.0f} tokens/s.")
    drafts = generator.describe_drafts()
    if drafts:
        tokens, seconds = tokens_and_seconds
        drafted_rate = (tokens - share_tokens) / (seconds - share_seconds)
        rank.terminal.say(f"With the drafter, rank 0 wrote {drafted_rate:,.0f} tokens/s. {drafts}")


def _check_and_complete(config: RunConfig, rank: Rank) -> None:
    """On the lead, when the files of responses exist: refuse those that another config wrote.

    Prompts that a server failed to answer are asked again, unless the run has a checkpoint already.
    """
    rank.starting("comparing the responses with the prompts")
    saved_settings = Checkpoints(config.folder).settings()
    target = Target(config.target)
    config = with_run_limits(config, target, saved_settings)
    sampling = run_sampling(config, target, saved_settings).sampling
    generator = Generator(config, target, sampling, Launch(), rank.terminal, rank.device)
    for job in open_jobs(generator, saved_settings):
        if not job.complete and saved_settings is None:
            job.answer(lambda: rank.state.working("writing responses"))
            rank.terminal.say(job.finish() or "")
