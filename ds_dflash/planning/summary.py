"""A run's setup, in words."""

from collections.abc import Sequence
from importlib.util import find_spec

from ds_dflash.config.schema import RunConfig, TrainConfig
from ds_dflash.device import pick_device
from ds_dflash.drafter.model import count_parameters
from ds_dflash.errors import UserError
from ds_dflash.exports.card import engine_warnings
from ds_dflash.exports.engines import verdict
from ds_dflash.exports.served_files import read_shape
from ds_dflash.generation.endpoint import read_key
from ds_dflash.generation.responses import check_responses
from ds_dflash.kernels.precision import check_precision
from ds_dflash.planning.foresight import foresee, obstacle_to_decoding
from ds_dflash.planning.memory import (
    GIB,
    WholeTarget,
    colocated_bytes,
    drafter_bytes,
    gpu_capacity,
    stage_bytes,
    unanswered,
)
from ds_dflash.planning.preflight import preflight
from ds_dflash.target.outline import RECURRENT_LAYER
from ds_dflash.terminal import labelled, plural
from ds_dflash.tracking.tracker import choose_store
from ds_dflash.training.checkpoints.history import Checkpoints, checkpoint_settings
from ds_dflash.training.checkpoints.to_drafter import check_place_for_export
from ds_dflash.training.drafter_defaults import warm_start_notes
from ds_dflash.training.recipes import oversized_step_notes
from ds_dflash.training.setup import Setup
from ds_dflash.training.stand_in import StandIn

_ROLE_WORDS = {"drafter": "drafters", "target": "targets", "both": "both roles"}
_EXPECTED = "Until the responses exist, the rows, the steps, the mask token and a recipe's rates are expectations."


def check_run(config: RunConfig, ranks: int, gpu_gib: float | None) -> str:
    """Make all of a launch's checks that load no weights, and describe the run."""
    check_place_for_export(config.output_dir)
    choose_store(config.output_dir, config.mlflow)
    check_responses(config, checkpoint_settings(config.output_dir))
    setup = foresee(config, [0] * ranks)
    capacity = gpu_capacity(gpu_gib)
    preflight(setup, capacity)
    lines, fit = (
        summarise(setup, ["this host"] * ranks),
        "Give --gpu-gib to check that the target fits.",
    )
    lines += _resumption(setup) + _phases(setup, capacity)
    try:
        check_precision(setup.config, pick_device())
        if unanswered(config) and config.generate.endpoint:
            read_key(config.generate.api_key_env)
    except UserError as refusal:
        # The config may be meant for another machine.
        lines.append(("note", f"This machine cannot run it: {refusal}"))
    if capacity:
        fit = f"The target fits GPUs of {capacity / GIB:.3g} GiB in {plural(config.topology.target_stages, 'stage')}."
    return f"{labelled(lines)}\nThe config and the data are valid. {fit}"


def _phases(setup: Setup, capacity: int | None) -> list[tuple[str, str]]:
    config, proves = setup.config, setup.config.proof_prompts > 0
    phases, notes, obstacle = (
        ["preparing", "training", "export"],
        [],
        obstacle_to_decoding(setup, capacity),
    )
    if unanswered(config):
        here = f"on every rank, each with the whole target in at least {WholeTarget.of(setup).least / GIB:.1f} GiB"
        phases.insert(
            0, f"responses ({'through generate.endpoint' if config.generate.endpoint else here})"
        )
    elif config.data.prompts:
        phases.insert(0, "responses (done)")
    if proves and obstacle:
        notes.append(f"The proof is left out: {obstacle}.")
    elif proves and not len(setup.data.eval):
        remedy = (
            "Give data.eval other conversations"
            if config.data.eval_share
            else "Set data.eval or data.eval_share"
        )
        notes.append(f"The proof is left out: nothing is held out. {remedy}.")
    elif proves:
        phases.append(f"proof (up to {plural(config.proof_prompts, 'held-out prompt')})")
    return [("phases", " > ".join(phases)), *(("note", note) for note in notes)]


def _resumption(setup: Setup) -> list[tuple[str, str]]:
    checkpoints = Checkpoints(setup.config.output_dir)
    if isinstance(setup.data, StandIn) and checkpoints.steps():
        return [
            (
                "note",
                "output_dir has checkpoints but not their responses. They resume only if those come out the same.",
            )
        ]
    # Only a comparison needs the settings, which fetch the target's weights.
    done, damaged = checkpoints.find_resume_point(setup.settings if checkpoints.steps() else {})
    notes = [("note", fault) for fault in damaged.values()]
    return [*notes, ("resume", f"after step {done} of {setup.steps}")] if done else []


def summarise(setup: Setup, host_names: Sequence[str]) -> list[tuple[str, str]]:
    """Labelled lines. ``host_names`` has one entry for each rank."""
    config, shape, stats, topology = setup.config, setup.shape, setup.data.stats, setup.topology
    stages, drafters = config.topology.target_stages, len(topology.drafters)
    runs = ", ".join(f"{layers.start}-{layers.stop - 1}" for layers in setup.stage_layers())
    target_memory = ", ".join(f"{need / GIB:.1f}" for need in stage_bytes(setup, stages))
    holder = "a target's stages" if stages > 1 else "a target"
    drafter_memory = drafter_bytes(setup, drafters) / GIB
    split = f"{len(topology.targets)} target + {drafters} drafter ranks"
    memory = f"about {target_memory} GiB for {holder}, {drafter_memory:.1f} for a drafter"
    if topology.colocated:
        split = (
            "one rank, both roles" if drafters == 1 else f"{drafters} ranks, each with both roles"
        )
        memory = f"about {colocated_bytes(setup, drafters) / GIB:.1f} GiB for a target and a drafter together"
    epochs = setup.steps * setup.rows_per_step / stats.rows
    expected, about = (setup.data.basis, "about ") if isinstance(setup.data, StandIn) else ((), "")
    skipped = "" if about else f" ({stats.skipped:,} skipped)"
    lines = [
        (
            "target",
            f"{config.target.model}, {config.target.precision}, layers {runs} of {setup.facts.num_layers}",
        ),
        (
            "drafter",
            f"{shape.variant}, {count_parameters(shape) / 1e6:,.1f}M parameters, {plural(shape.num_layers, 'layer')}, "
            f"block {shape.block_size}, reads layers {list(shape.target_layer_ids)}, mask token {shape.mask_token_id}"
            + (f", starts from {config.drafter.init_from}" if config.drafter.init_from else ""),
        ),
        (
            "data",
            f"{plural(stats.conversations, 'conversation')}{skipped} in {about}{plural(stats.rows, 'row')} "
            f"of {config.data.row_tokens:,} tokens and {plural(stats.eval_rows, 'held-out row')}",
        ),
        *(("read", account.describe(name)) for name, account in setup.data.accounts),
        (
            "training",
            f"{about}{plural(setup.steps, 'step')} of {plural(setup.rows_per_step, 'row')} ({epochs:.3g} "
            f"epochs), {config.train.optimizer} at {config.train.lr:g}, {config.train.precision}",
        ),
        *(("expected", text) for text in ([_EXPECTED, *expected] if about else ())),
        ("loss", _loss(config)),
        ("split", split + (f", in pipelines of {stages} stages" if stages > 1 else "")),
        *_placement(setup, host_names),
        ("memory", memory),
        (
            "warm-up",
            " > ".join("+".join(map(str, turn)) for turn in topology.turns(config.warmup.order)),
        ),
        ("serving", verdict(setup.facts.model_type)),
    ]
    notes = [
        *setup.target_notes,
        *setup.data.notes,
        *engine_warnings(shape, setup.facts.model_type),
    ]
    notes += _idle_keys(config) + oversized_step_notes(config, stats.rows, setup.rows_per_step)
    if config.drafter.init_from is not None:
        notes += warm_start_notes(read_shape(config.drafter.init_from), shape)
    if RECURRENT_LAYER in setup.facts.layer_types and find_spec("fla") is None:
        notes.append(
            "The target's recurrent layers run in plain torch; on a GPU, install flash-linear-attention."
        )
    if config.target.random_weights:
        notes.append(
            "target.random_weights is set: this run can measure speed, but its drafter is of no use."
        )
    return lines + [("note", note) for note in notes]


def _idle_keys(config: RunConfig) -> list[str]:
    """A recipe fills some of them in, so they are told apart only where none does."""
    train, usual = config.train, TrainConfig()
    needs = {
        "momentum": ("train.optimizer=muon", train.optimizer == "muon"),
        "lr_decay_share": ("train.lr_schedule=flat", train.lr_schedule == "flat"),
    }
    return [
        f"train.{key} has no effect without {need}."
        for key, (need, met) in needs.items()
        if not met and config.recipe == "paper" and getattr(train, key) != getattr(usual, key)
    ]


def _loss(config: RunConfig) -> str:
    loss = config.loss
    names = "ce", "kl", "tv", "features"
    terms = " + ".join(f"{weight:g} {name}" for name in names if (weight := getattr(loss, name)))
    slots = "sampled slots" if loss.slot_sampling else "all slots"
    draws = plural(config.train.draws_per_row, "draw")
    return f"{terms}, {loss.weights} weights, labels from the {loss.labels}, {slots}, {draws} of anchors a row"


def _placement(setup: Setup, host_names: Sequence[str]) -> list[tuple[str, str]]:
    topology, lines = setup.topology, []
    for host in dict.fromkeys(host_names):
        own = [rank for rank, name in enumerate(host_names) if name == host]
        here = {
            words: [rank for rank in own if topology.role(rank) == role]
            for role, words in _ROLE_WORDS.items()
        }
        lines.append(
            (
                "host",
                f"{host}: " + ", ".join(f"{role} {ranks}" for role, ranks in here.items() if ranks),
            )
        )
    if len(lines) > 1:
        crossing = (
            [] if topology.colocated else [f"{topology.crossing_share():.0%} of the hidden states"]
        )
        if len({topology.hosts[rank] for rank in topology.drafters}) > 1:
            crossing.append("the drafters' gradients and weights")
        if any(len({topology.hosts[rank] for rank in ranks}) > 1 for ranks in topology.pipelines):
            crossing.append("the states between some stages")
        lines.append(("network", f"between hosts go {', '.join(crossing)}"))
    return lines
