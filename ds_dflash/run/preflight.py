"""Every check that is made before weights load.

``ds-dflash check`` and the launch call the same four functions: ``check_outputs``, which is quick,
``check_machine``, ``preflight``, which reads the target's config and the data, and ``check_heads``.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ds_dflash.config.deepspeed import engine_settings
from ds_dflash.config.schema import RunConfig
from ds_dflash.data.tokens.tokenising import Progress
from ds_dflash.device import DTYPES, check_run_precisions, device_name, has_fp8, pick_device
from ds_dflash.distributed.topology import split_ranks
from ds_dflash.errors import UserError, explained
from ds_dflash.exports.files import read_weights
from ds_dflash.generation.endpoint import read_key
from ds_dflash.generation.generator import check_given_drafter
from ds_dflash.generation.job import check_responses
from ds_dflash.generation.synthetic.job import check_prompts
from ds_dflash.kernels.softmax import summarise
from ds_dflash.kernels.tiles import NARROWEST_HEAD, widest_head
from ds_dflash.planning.encoder_cost import EncoderCost
from ds_dflash.planning.memory import DecodingMemory, TrainingMemory
from ds_dflash.run.resolve import Run, resolve_run
from ds_dflash.target.model import Target
from ds_dflash.tracking.mlflow import check_store
from ds_dflash.tracking.writers import enabled_sections
from ds_dflash.training.checkpoints.export import check_place_for_export
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.zero_engine import check_zero_settings


@dataclass(frozen=True)
class Preflight:
    """A run that has passed the checks."""

    run: Run
    resume_step: int
    """The step of the newest undamaged checkpoint. It is 0 for a new run."""
    damaged: dict[int, str]
    """What is wrong with each later checkpoint, by its step."""


def preflight(
    config: RunConfig,
    hosts: Sequence[int],
    gpu_bytes: Sequence[int] | None,
    progress: Progress | None = None,
    has_responses: bool = False,
) -> Preflight:
    """Raise ``UserError`` if the run cannot train. It writes to the data cache and nowhere else.

    ``hosts`` and ``gpu_bytes`` have an entry for each rank; without GPUs, memory is not checked.
    A launch calls this before it spends time on responses. Once the responses exist and have been
    compared with the prompts, it calls this again with ``has_responses``, since the data decides
    some defaults.
    """
    if not has_responses:
        _check_stored_work(config)

    run = resolve_run(config, hosts, progress, may_estimate=not has_responses)
    resolved = run.resolved
    drafters = len(run.topology.drafters)
    check_zero_settings(engine_settings(resolved.deepspeed, resolved.train, drafters))
    # ``config.unanswered`` lists the keys whose prompts have no responses yet.
    generates_here = config.unanswered and not config.generate.endpoint
    if generates_here:
        run.target.require_decodable()
    if run.stats.images:
        with explained("The data has images, but the vision encoder would not load", UserError):
            run.target.require_tower()
    if config.unanswered:
        check_given_drafter(config, run.target)
    if gpu_bytes and generates_here:
        copies = max(Counter(hosts).values()) if config.topology.share_gpu else 1
        decoding_memory(run).check_fits(min(gpu_bytes), copies)
    if gpu_bytes:
        _check_training_fits(run, min(gpu_bytes[rank] for rank in run.topology.targets))
    if resolved.init_from is not None:
        # Reading the tensors is the check. A file's header would show neither NaN nor a reduced
        # draft vocabulary.
        read_weights(resolved.init_from)

    checkpoints = Checkpoints(config.folder)
    if checkpoints.steps() and run.prepared is None:
        # The checkpoints can be compared with the run only once the responses exist.
        return Preflight(run, 0, {})
    # ``checkpoint_settings`` downloads the target, and is needed only to compare with a checkpoint.
    settings = run.checkpoint_settings if checkpoints.steps() else {}
    return Preflight(run, *checkpoints.find_resume_point(settings))


def _check_stored_work(config: RunConfig) -> None:
    """Refuse prompts and responses in ``output_dir`` that another config has written."""
    target = Target(config.target)
    checkpoint = Checkpoints(config.folder).settings()
    if config.data.synthetic_prompts and not check_prompts(config, target, checkpoint):
        # Responses are compared with their prompts, and these are yet to be written.
        real_data = config.data.model_copy(update={"synthetic_prompts": None})
        config = config.model_copy(update={"data": real_data})
    check_responses(config, target, checkpoint)


def training_memory(run: Run) -> TrainingMemory:
    return TrainingMemory(run.resolved, run.target, run.stats.mix, _encoder_bytes(run))


def decoding_memory(run: Run) -> DecodingMemory:
    """For writing responses on this machine's GPU. Without one, FP8 units are assumed."""
    device = pick_device()
    config = run.config.for_device(device.type != "cuda" or has_fp8(device))
    return DecodingMemory.of(config, run.target, _encoder_bytes(run))


def _encoder_bytes(run: Run) -> int:
    return EncoderCost.of(run.target, run.stats.images, run.config.target_precision).size


def _check_training_fits(run: Run, capacity: int) -> None:
    topology = run.config.topology
    targets, drafters = split_ranks(topology, len(run.topology.hosts))
    mix = run.stats.mix
    memory = training_memory(run)
    if mix.sure_longest < mix.longest:
        # A long response that may never be written is no reason to refuse.
        memory = memory.with_longest(mix.sure_longest)
    # A lone rank that is too small fails in its first step, but a long conversation may come late.
    if topology.colocate or (not targets and mix.sure_longest):
        memory.check_colocated_fits(capacity, drafters)
    memory.check_stages_fit(capacity, targets, drafters, topology.target_stages)


def check_outputs(config: RunConfig, uses_mlflow: bool = True) -> None:
    """Raise ``UserError`` if the run could not export its drafter or send its metrics."""
    check_place_for_export(config.folder)
    # These are called only for their errors, over the other trackers' sections and MLflow's store.
    enabled_sections(config)
    if uses_mlflow:
        check_store(config.folder, config.mlflow)


def check_machine(config: RunConfig, device: torch.device) -> None:
    """Raise ``UserError`` if this machine lacks something. Every rank of a launch calls it."""
    check_run_precisions(config.train.precision, config.target_precision, device)
    if config.unanswered and config.generate.endpoint:
        read_key(config.generate.api_key_env)
    if device.type == "cuda":
        _try_a_kernel(device)
    else:
        Target(config.target).refuse_cpu_fallback()


def _try_a_kernel(device: torch.device) -> None:
    """A server may write the responses, and the first kernel would then run only after them."""
    remedy = (
        "They need a torch and a driver that know this GPU, and Triton, which needs a C compiler "
        "and Python's headers."
    )
    # Each of those fails with an error of another kind.
    with explained(f"Kernels do not run on the {device_name(device)}", Exception, remedy=remedy):
        lse, _ = summarise(torch.zeros(1, 128, device=device))
        lse.item()


def check_heads(run: Run, shared_bytes: int) -> None:
    """Refuse heads that no attention kernel takes, on a GPU with so much shared memory."""
    resolved = run.resolved
    _check_head_fits(
        "The target's", run.target.widest_head_dim, resolved.target_precision, shared_bytes, ""
    )
    head_dim = resolved.shape.head_dim
    _check_head_fits(
        "The drafter's",
        head_dim,
        resolved.train.precision,
        shared_bytes,
        " Set a smaller drafter.head_dim.",
    )
    if head_dim < NARROWEST_HEAD and run.config.compile.backend == "inductor":
        raise UserError(
            f"The drafter's heads of {head_dim} are too narrow for a GPU's attention kernel. "
            f"Set drafter.head_dim to {NARROWEST_HEAD} or more."
        )


def _check_head_fits(
    whose: str, head_dim: int, precision: str, shared_bytes: int, remedy: str
) -> None:
    widest = widest_head(DTYPES[precision], shared_bytes)
    if head_dim <= widest:
        return
    if head_dim <= widest_head(torch.bfloat16, shared_bytes):
        remedy = " They fit in bf16."
    raise UserError(
        f"{whose} heads of {head_dim} are too wide for a GPU with {shared_bytes // 1024} KB of "
        f"shared memory, whose attention kernels take up to {widest} in {precision}.{remedy}"
    )
