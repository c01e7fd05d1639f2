"""Describing a run, as ``check`` and the start of a launch print it."""

import json
from collections.abc import Sequence
from importlib.util import find_spec

from ds_dflash.config.data import DataConfig
from ds_dflash.config.schema import RunConfig, TrainConfig
from ds_dflash.device import pick_device
from ds_dflash.distributed.topology import Topology, split_ranks
from ds_dflash.drafter.model import count_parameters
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.errors import UserError
from ds_dflash.exports.engines import engine_support, engine_warnings, image_support, image_warnings
from ds_dflash.exports.files import read_shape
from ds_dflash.generation.synthetic.job import check_prompts
from ds_dflash.kernels.tiles import shared_memory_bytes
from ds_dflash.planning.image_stats import ImageStats
from ds_dflash.planning.memory import GIB, gpu_capacity, why_no_proof
from ds_dflash.run.preflight import (
    Preflight,
    check_heads,
    check_machine,
    check_outputs,
    decoding_memory,
    preflight,
    training_memory,
)
from ds_dflash.run.resolve import Run
from ds_dflash.storage.stored_run import check_access, refresh
from ds_dflash.target.architecture import RECURRENT_LAYER
from ds_dflash.target.image_rules import ImageRules
from ds_dflash.terminal import labelled, plural
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.defaults import max_harmless_rows_per_step, tuned_rows_per_step
from ds_dflash.training.resolved import ResolvedConfig

Lines = list[tuple[str, str]]
"""Each line's label and text."""
_ROLE_NAMES = {"drafter": "drafters", "target": "targets", "both": "both roles"}
_SIZE_SETTINGS = ("size", "max_image_size", "max_soft_tokens", "do_pan_and_scan")
"""Those of an image processor's settings that decide an image's tokens."""
_ESTIMATED = (
    "Until the responses exist, the rows, the steps, the mask token and a recipe's rates are "
    "expectations."
)


def check_and_describe(config: RunConfig, ranks: int, gpu_gib: float | None) -> str:
    """The ``check`` command, for ``ranks`` ranks on one host."""
    capacity = gpu_capacity(gpu_gib)
    # A launch does these as it locks the folder.
    check_access(config.folder)
    refresh(config.folder, with_shards=True)
    config.folder.check_own_files()
    check_outputs(config)
    checked = preflight(config, [0] * ranks, [capacity] * ranks if capacity else None)
    lines = summarise(checked.run, ["this host"] * ranks)
    lines += _resume_lines(checked)
    lines += _phase_lines(checked.run, capacity)
    if capacity and config.unanswered:
        lines += _room_lines(checked.run, capacity)
    try:
        device = pick_device()
        check_machine(config, device)
        if device.type == "cuda":
            check_heads(checked.run, shared_memory_bytes())
    except UserError as refusal:
        # The config may be meant for another machine.
        lines.append(("note", f"This machine cannot run it: {refusal}"))
    fit = "Give --gpu-gib to check that the target fits."
    if capacity:
        stages = plural(config.topology.target_stages, "stage")
        fit = f"The target fits GPUs of {capacity / GIB:.3g} GiB in {stages}."
    return f"{labelled(lines)}\nThe config and the data are valid. {fit}"


def summarise(run: Run, host_names: Sequence[str]) -> Lines:
    """The lines that describe a run. ``host_names`` has an entry for each rank."""
    facts = run.target.facts
    layers = ", ".join(f"{stage.start}-{stage.stop - 1}" for stage in run.stage_layers)
    target = f"{run.config.target.model}, {run.resolved.target_precision}"
    serving = [engine_support(run.resolved.shape, facts.model_type)]
    if run.stats.images:
        serving.append(image_support(run.resolved.shape, facts.model_type))
    turns = run.topology.turns(run.config.warmup.order)
    return [
        ("target", f"{target}, layers {layers} of {facts.num_layers}"),
        ("drafter", _drafter(run)),
        *_data_lines(run),
        ("sampling", run.served.describe()),
        ("loss", _loss(run.resolved)),
        ("split", _split(run.topology)),
        *_host_lines(run.topology, host_names),
        ("memory", _memory(run)),
        ("warm-up", " > ".join("+".join(map(str, turn)) for turn in turns)),
        *(("serving", text) for text in serving),
        *(("note", note) for note in (*run.served.notes, *_notes(run))),
    ]


def _drafter(run: Run) -> str:
    config = run.resolved
    shape = config.shape
    is_provisional = not run.stats.counted and run.stats.auto_window is not None
    text = (
        f"{shape.variant}, {count_parameters(shape) / 1e6:,.1f}M parameters, "
        f"{plural(shape.num_layers, 'layer')}, block {shape.block_size}, "
        f"{_window(shape, is_provisional)}, reads layers {list(shape.target_layer_ids)}, "
        f"mask token {shape.mask_token_id}"
    )
    return f"{text}, starts from {config.init_from}" if config.init_from else text


def _window(shape: DrafterShape, is_provisional: bool) -> str:
    if not shape.sliding_layers:
        return "no window"
    window = f"window {shape.sliding_window:,}"
    if is_provisional:
        window = f"a window that the responses will decide (perhaps {shape.sliding_window:,})"
    if len(shape.sliding_layers) == shape.num_layers:
        return window
    return f"{window} in layers {list(shape.sliding_layers)}"


def _data_lines(run: Run) -> Lines:
    stats = run.stats
    train = run.resolved.train
    about = "" if stats.counted else "about "
    skipped = f" ({stats.skipped:,} skipped)" if stats.counted else ""
    data = (
        f"{plural(stats.conversations, 'conversation')}{skipped} in "
        f"{about}{plural(stats.rows, 'row')} of {run.resolved.row_tokens:,} tokens "
        f"and {plural(stats.eval_rows, 'held-out row')}"
    )
    training = (
        f"{about}{plural(train.max_steps, 'step')} of {plural(train.rows_per_step, 'row')} "
        f"({train.epochs:.3g} epochs), {train.optimizer} at {train.lr:g}, {train.precision}"
    )
    lines = [("data", data)]
    mix = stats.mix
    if mix.longest:
        long = (
            f"{about}{plural(mix.long_conversations, 'conversation')} in several rows, the longest "
            f"of {about}{mix.longest:,} tokens; {mix.passes_per_row:.2f} target passes a row"
        )
        lines.append(("long", long))
    if stats.images:
        lines.append(("images", _images(run, stats.images)))
    lines += [("read", source) for source in stats.sources]
    if run.config.data.synthetic_prompts:
        lines.append(("synthetic", _synthetic(run.config.data, bool(stats.images))))
    lines.append(("training", training))
    if not stats.counted:
        lines += [("expected", text) for text in (_ESTIMATED, *stats.assumptions)]
    return lines


def _images(run: Run, images: ImageStats) -> str:
    processor = run.target.image_processor
    settings = processor.facts.processor.image_processor.to_dict()
    sizes = {key: settings[key] for key in _SIZE_SETTINGS if settings.get(key)}
    sizes |= processor.facts.arguments
    amount = (
        f"{images.count:,} distinct, of" if run.stats.counted else f"{images.count:,}, of about"
    )
    return (
        f"{amount} {images.mean_tokens:,.0f} tokens on average and up to {images.most_tokens:,}; "
        f"the processor has {json.dumps(sizes, default=str)} (target.image_args)"
    )


def _synthetic(data: DataConfig, has_images: bool) -> str:
    prompts = plural(data.synthetic_prompts or 0, "model-generated prompt")
    kind = "like yours" if data.has_real_data else "on a broad mix of tasks"
    if has_images and data.has_real_data:
        kind = "of text alone, like those of yours that have no image"
    if data.has_real_data or data.eval:
        return f"{prompts}, {kind}; only the data that you gave is held out"
    return f"{prompts}, {kind}; the held-out ones are model-generated too, unless data.eval is set"


def _loss(config: ResolvedConfig) -> str:
    """The loss's terms, how a block's slots are weighted, and whether a random half is scored."""
    loss = config.loss
    weights = {"ce": loss.ce, "kl": loss.kl, "tv": loss.tv, "features": loss.features}
    terms = " + ".join(f"{weight:g} {name}" for name, weight in weights.items() if weight)
    slots = "sampled slots" if loss.slot_sampling else "all slots"
    draws = plural(config.train.draws_per_row, "draw")
    return (
        f"{terms}, {loss.weights} weights, labels from the {loss.labels}, {slots}, "
        f"{draws} of anchors a row"
    )


def _split(topology: Topology) -> str:
    drafters = len(topology.drafters)
    if topology.colocated:
        return f"{drafters} ranks, each with both roles" if drafters > 1 else "one rank, both roles"
    text = f"{len(topology.targets)} target + {drafters} drafter ranks"
    stages = len(topology.pipelines[0])
    return f"{text}, in pipelines of {stages} stages" if stages > 1 else text


def _memory(run: Run) -> str:
    memory = training_memory(run)
    drafters = len(run.topology.drafters)
    if run.topology.colocated:
        together = memory.colocated(drafters) / GIB
        return f"about {together:.1f} GiB for a target and a drafter together"
    stages = memory.stages(run.config.topology.target_stages, len(run.topology.pipelines))
    sizes = ", ".join(f"{size / GIB:.1f}" for size in stages)
    target = "a target's stages" if len(stages) > 1 else "a target"
    return f"about {sizes} GiB for {target}, {memory.drafter(drafters) / GIB:.1f} for a drafter"


def _room_lines(run: Run, capacity: int) -> Lines:
    """How long the conversations may get, for a run whose responses are yet to be written."""
    topology = run.config.topology
    targets, drafters = split_ranks(topology, len(run.topology.hosts))
    limit = run.resolved.settings["data.context_tokens"]
    memory = training_memory(run)
    tokens = memory.longest_fitting(capacity, targets, drafters, topology.target_stages, limit)
    if not tokens:
        return []
    text = f"training holds conversations of up to {tokens:,} tokens"
    if tokens < limit:
        text += (
            ". A longer one stops the job once the responses are written; "
            f"data.context_tokens={tokens} prevents that"
        )
    return [("room", text)]


def _host_lines(topology: Topology, host_names: Sequence[str]) -> Lines:
    lines = []
    for host in dict.fromkeys(host_names):
        on_host = [rank for rank, name in enumerate(host_names) if name == host]
        parts = []
        for role, role_name in _ROLE_NAMES.items():
            ranks = [rank for rank in on_host if topology.role(rank) == role]
            if ranks:
                parts.append(f"{role_name} {ranks}")
        lines.append(("host", f"{host}: {', '.join(parts)}"))
    if len(lines) == 1:
        return lines

    def spans_hosts(ranks: Sequence[int]) -> bool:
        return len({topology.hosts[rank] for rank in ranks}) > 1

    traffic = []
    if topology.crossing_share():
        traffic.append(f"{topology.crossing_share():.0%} of the hidden states")
    if spans_hosts(topology.drafters):
        traffic.append("the drafters' gradients and weights")
    if any(map(spans_hosts, topology.pipelines)):
        traffic.append("the states between some stages")
    return [*lines, ("network", f"between hosts go {', '.join(traffic)}")]


def _resume_lines(checked: Preflight) -> Lines:
    run = checked.run
    if run.prepared is None and Checkpoints(run.config.folder).steps():
        note = (
            "output_dir has checkpoints but not their responses. "
            "They resume only if those come out the same."
        )
        return [("note", note)]
    if not checked.resume_step:
        return []
    lines = [("note", fault) for fault in checked.damaged.values()]
    steps = run.resolved.train.max_steps
    return [*lines, ("resume", f"after step {checked.resume_step} of {steps}")]


def _phase_lines(run: Run, capacity: int | None) -> Lines:
    """The phases that the job will have. ``capacity`` is a GPU's bytes, if they are known."""
    config = run.config
    phases = []
    if config.data.synthetic_prompts:
        is_done = check_prompts(config, run.target, Checkpoints(config.folder).settings())
        phases.append("prompts (done)" if is_done else "prompts (written by the target)")
    if config.unanswered and config.generate.endpoint:
        phases.append("responses (through generate.endpoint)")
    elif config.unanswered:
        gib = decoding_memory(run).minimum / GIB
        phases.append(
            f"responses (on every rank, each with the whole target in at least {gib:.1f} GiB)"
        )
    elif config.prompt_files:
        phases.append("responses (done)")
    notes = []
    if config.unanswered and config.generate.first_prompts:
        unused = _why_no_first_drafter(run)
        if unused:
            notes.append(("note", f"generate.first_prompts has no effect, as {unused}."))
        else:
            phases.append("first drafter (part of the way through the responses)")
    phases += ["preparing", "training", "export"]

    obstacle = why_no_proof(config, run.target, capacity)
    if not obstacle and not run.stats.eval_rows:
        remedy = "Set data.eval or data.eval_share"
        if config.data.eval_share:
            remedy = "Give data.eval other conversations"
        obstacle = f"nothing is held out. {remedy}"
    if config.proof_prompts and obstacle:
        notes.append(("note", f"The proof is left out: {obstacle}."))
    elif config.proof_prompts:
        phases.append(f"proof (up to {plural(config.proof_prompts, 'held-out prompt')})")
    return [("phases", " > ".join(phases)), *notes]


def _why_no_first_drafter(run: Run) -> str | None:
    settings = run.config.generate
    assert settings.first_prompts
    prompts = sum(corpus.conversations for corpus in run.stats.unanswered)
    if settings.endpoint:
        return "generate.endpoint writes the responses"
    if settings.drafter != "auto":
        return "generate.drafter is not auto"
    if settings.first_prompts >= prompts:
        return f"it leaves none of the {plural(prompts, 'prompt')} to answer"
    return None


def _notes(run: Run) -> list[str]:
    config = run.resolved
    facts = run.target.facts
    notes = [
        *run.target_notes,
        *run.stats.notes,
        *engine_warnings(config.shape, facts.model_type),
        *_unused_key_notes(config),
        *large_batch_notes(config, run.stats.rows),
    ]
    if run.stats.images:
        notes += image_warnings(facts.model_type, ImageRules.of(run.target.hf_config))
    if config.init_from is not None:
        notes += warm_start_notes(read_shape(config.init_from), config.shape)
    if RECURRENT_LAYER in facts.layer_types and find_spec("fla") is None:
        notes.append(
            "The target's recurrent layers run in plain torch; "
            "on a GPU, install flash-linear-attention."
        )
    if run.config.target.random_weights:
        notes.append(
            "target.random_weights is set: this run can measure speed, "
            "but its drafter is of no use."
        )
    return notes


def _unused_key_notes(config: ResolvedConfig) -> list[str]:
    # The tuned recipe sets these keys itself, so there a changed value need not be the user's.
    if config.recipe != "paper":
        return []
    train = config.train
    default = TrainConfig()
    notes = []
    if train.optimizer != "muon" and train.momentum != default.momentum:
        notes.append("train.momentum has no effect without train.optimizer=muon.")
    if train.lr_schedule != "flat" and train.lr_decay_share != default.lr_decay_share:
        notes.append("train.lr_decay_share has no effect without train.lr_schedule=flat.")
    return notes


def large_batch_notes(config: ResolvedConfig, rows: int) -> list[str]:
    """A note if the batch is far too large for data of ``rows`` training rows."""
    batch = config.train.rows_per_step
    if batch <= max_harmless_rows_per_step(config.recipe, rows, config.row_tokens):
        return []
    suitable = tuned_rows_per_step(rows, config.row_tokens) * config.row_tokens
    keys = "data.row_tokens"
    if batch > 1:
        keys += " or train.rows_per_step, which is at least the number of drafter ranks"
    return [
        f"A step has {batch * config.row_tokens:,} tokens, where about {suitable:,.0f} suit so "
        f"little data. Fewer, larger steps train a weaker drafter: add data, or lower {keys}."
    ]


def warm_start_notes(source: DrafterShape, shape: DrafterShape) -> list[str]:
    """Notes on where training computes another function than the warm start's ``source`` did."""
    differences = {
        "the block's size": source.block_size != shape.block_size,
        "which token each slot predicts": source.sample_from_anchor != shape.sample_from_anchor,
        "attention within a block, which here goes both ways": (
            source.causal_layers != shape.causal_layers
        ),
        "the sliding window": (
            source.sliding_window != shape.sliding_window
            or source.sliding_layers != shape.sliding_layers
        ),
        "the scaling of logits": source.logit_multiplier != 1 or source.logit_softcap is not None,
    }
    return [
        f"drafter.init_from differs in {what}; it starts below its old quality."
        for what, differs in differences.items()
        if differs
    ]
