"""Training the first drafter: a small run inside the job, on the same ranks and links.

It has the main run's shapes, so that both use the same compiled code. It holds nothing out, tracks
nothing, and exports its weights straight from the device.
"""

import math
from collections.abc import Mapping

from ds_dflash.compiler import compiling_allowed
from ds_dflash.config.deepspeed import read_deepspeed
from ds_dflash.config.schema import RunConfig, TrainConfig
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.distributed.schedule import Schedule
from ds_dflash.distributed.verdict import Stopped
from ds_dflash.errors import UserError
from ds_dflash.exports.embedding_scale import exported_shape, exported_weights
from ds_dflash.exports.files import save_drafter
from ds_dflash.generation.first_drafter import FirstDrafterFolder
from ds_dflash.run.preflight import Preflight
from ds_dflash.run.rank import Rank
from ds_dflash.run.resolve import Run
from ds_dflash.run.startup import Startup
from ds_dflash.run.train_phase import load_roles, warm_up_roles
from ds_dflash.target.model import Target
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.checkpoints.storage import write_manifest
from ds_dflash.training.resolved import Resolver
from ds_dflash.training.trainer import Trainer

_BATCH_KEYS = ("train_batch_size", "gradient_accumulation_steps")
"""The DeepSpeed settings that may repeat the main run's batch size."""
_CARD = """# First drafter

ds-dflash trained this drafter on the first of a run's responses, to write the others faster.
It was not evaluated. The drafter to serve is the run's own, in `../../drafter`.
"""


def first_config(
    config: RunConfig, target: Target, sampling: Sampling, length: Mapping[str, int]
) -> RunConfig:
    """The config of the first drafter's run, for the main run's ``config``.

    The user's batch, rates and length are meant for all the data, so the tuned recipe chooses them.
    ``length`` has its ``epochs`` or its ``max_steps``.
    """
    folder = FirstDrafterFolder(config.folder).files
    main = Resolver(config, target).resolve(rows=1, drafters=1, sampling=sampling)
    data: dict[str, object] = {
        "train": str(folder.responses),
        "prompts": None,
        "synthetic_prompts": None,
        "columns": {},
        "eval": None,
        "eval_share": 0.0,
        "anchors_per_row": main.anchors_per_row,
    }
    train = TrainConfig(
        epochs=length.get("epochs"),
        max_steps=length.get("max_steps"),
        precision=main.train.precision,
        scale_features=main.train.scale_features,
        max_grad_norm=main.train.max_grad_norm,
    )
    settings = read_deepspeed(config)
    changes = {
        "output_dir": folder.root,
        "recipe": "tuned",
        "data": config.data.model_copy(update=data),
        "loss": main.loss,
        "train": train,
        "deepspeed": {key: value for key, value in settings.items() if key not in _BATCH_KEYS},
        "target": config.target.model_copy(update={"check_responses": False}),
        "generate": config.generate.model_copy(update={"drafter": None}),
        "checkpoint": config.checkpoint.model_copy(update={"keep": 1}),
        # A skipped step leaves the weights as they were, and even a poor drafter breaks nothing.
        "failure": config.failure.model_copy(update={"max_skipped_steps": 2**63}),
    }
    return config.model_copy(update=changes)


def fit_checkpoint_to(drafters: int, checkpoints: Checkpoints) -> int | None:
    """Let a stopped training go on with so many ``drafters``. Returns its steps, if there is one.

    A main run refuses a batch that its drafters do not divide, so that its weights never depend on
    the ranks. Nothing depends on these weights, so the batch is rounded up instead.
    """
    newest = checkpoints.newest()
    if newest is None:
        return None
    batch = math.ceil(newest.settings["train.rows_per_step"] / drafters) * drafters
    settings = newest.settings | {"train.rows_per_step": batch}
    write_manifest(checkpoints.path(newest.step), newest.model_copy(update={"settings": settings}))
    return settings["steps"]


def train_first_drafter(startup: Startup, checked: Preflight | None, rank: Rank) -> bool:
    """Train, and return whether there is an export. It is a collective.

    Only the lead has ``checked`` the run. Afterwards the rank holds no model, and may compile.
    """
    role = rank.state.role
    rank.state.activity_suffix = " (first drafter)"
    with compiling_allowed():
        is_exported = _train(*startup.follow(checked), rank)
    rank.free_memory()
    # Ranks that share a GPU size their KV caches by what is free.
    is_exported = rank.world.gather("freed", is_exported)[0]
    rank.state.role = role
    rank.state.activity_suffix = ""
    return is_exported


def _train(run: Run, schedule: Schedule, rank: Rank) -> bool:
    """Returns whether this rank has exported the drafter."""
    roles = load_roles(run, schedule, rank)
    warm_up_roles(run, roles, rank, log=lambda metrics: None)
    rank.state.can_save = True
    is_exported = False
    if roles.trainer is None:
        roles.serve_states(schedule, rank)
    else:
        _take_steps(roles.trainer, rank)
        is_exported = rank.is_lead and _export(run, roles.trainer, rank)
    # NCCL calls a send complete before it has been delivered, so no rank frees its buffers yet.
    rank.state.waiting("waiting for the other ranks to finish training")
    rank.world.gather("trained")  # a barrier
    return is_exported


def _take_steps(trainer: Trainer, rank: Rank) -> None:
    """Train to the end, with no checkpoint of the last step. Raises ``Stopped`` if asked to."""
    steps = trainer.schedule.steps
    if trainer.steps_done:
        rank.terminal.say(f"Resuming the first drafter after step {trainer.steps_done} of {steps}.")
    while trainer.step():
        step = trainer.steps_done
        rank.terminal.progress("first drafter, step", step, steps)
        if trainer.checkpoint_is_due and step < steps:
            trainer.save(wait=False)
    rank.terminal.close()
    if trainer.steps_done == steps:
        return
    trainer.save()
    saved = ", which is saved" if trainer.steps_done else ""
    raise Stopped(
        f"Stopped after step {trainer.steps_done} of the first drafter's {steps}{saved}. "
        "Finished responses are kept, and the same command resumes."
    )


def _export(run: Run, trainer: Trainer, rank: Rank) -> bool:
    """Returns False if the drafter cannot be written, as on a full disk."""
    rank.state.working("exporting the drafter")
    shape = run.resolved.shape
    family = run.target.facts.model_type
    try:
        save_drafter(
            run.config.folder.drafter,
            exported_shape(shape, family),
            exported_weights(shape, family, trainer.served_weights()),
            run.resolved.dtype,
            _CARD,
            target_fingerprint=run.checkpoint_settings["target_fingerprint"],
        )
    except UserError as error:
        rank.terminal.warn(f"going on without the first drafter. {error}")
        return False
    return True
