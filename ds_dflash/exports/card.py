"""An export's model card: what was measured, how to serve it, and where an engine will disagree.

The card is made to be published, so it names no local folder. The engines' commands are in
``card_commands.py``.
"""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

import ds_dflash
from ds_dflash import migrations
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.variants import variant_class
from ds_dflash.exports.advice import (
    Advice,
    DraftSampling,
    ServingFigures,
    timing_notes,
    with_interval,
)
from ds_dflash.exports.by_depth import (
    PLOT,
    DepthFigures,
    describe_range,
    describe_reach,
    fall_notes,
)
from ds_dflash.exports.card_commands import (
    DRAFTER,
    MERGED_TARGET,
    ONLY_WITH_ENCODER,
    ModelName,
    llama_cpp_commands,
    merge_code,
    sglang_command,
    transformers_class,
    transformers_code,
    vllm_command,
)
from ds_dflash.exports.engines import (
    LLAMA_CPP,
    SGLANG,
    TRANSFORMERS,
    VLLM,
    can_serve,
    engine_support,
    engine_warnings,
    scale_mismatches,
    window_notes,
)
from ds_dflash.target.image_rules import FAMILIES as IMAGE_FAMILIES

Figures = Mapping[str, float | int | str]
"""The rows of the card's table "Measured", by label."""

STARTED_FROM = "Started from"
"""The label of the figure that names the drafter from which a warm start began."""
_VLLM_VERSIONS = (
    "Commands of this form have run with vLLM 0.36, for other drafters and a Llama target. Before"
    " 0.29, probabilistic drafts shift the target's distribution, so do not use them there."
)
_SET_DRAFTER = 'export DRAFTER="$PWD"  # in the folder that holds this file'


def model_card(
    shape: DrafterShape,
    target: str,
    figures: Figures,
    family: str | None = None,
    revision: str | None = None,
    adapter_base: str | None = None,
    settings: Mapping[str, Any] = {},
    serving: Sequence[ServingFigures] = (),
    draft_sampling: DraftSampling = "greedy",
    caveats: Sequence[str] = (),
    by_depth: Sequence[DepthFigures] = (),
    data_origin: str | None = None,
    image_args: Mapping[str, Any] | None = None,
) -> str:
    """Return an export's README.md. The training's ``settings`` are shown unredacted.

    ``family`` is the target's ``model_type``, and ``adapter_base`` its base if it is a LoRA
    adapter. ``serving`` is what the proof found, which decides the commands' settings. Without
    it they draft the whole block, with ``draft_sampling``. The ``caveats`` qualify its verdict.
    With several ranges ``by_depth``, the card shows their plot, which must be saved beside it.
    ``data_origin`` is a paragraph on which of the data was model-generated. ``image_args`` are
    the target's, which the commands pass on.
    """
    model = ModelName.publishable(target, revision)
    advice = Advice.of(serving) if serving else Advice.fixed(shape.draft_tokens, draft_sampling)
    paragraphs = [
        *_introduction(shape, model, family),
        *([data_origin] if data_origin else []),
        *_tables(figures, serving, by_depth, settings),
        *_first_commands(model, image_args),
        "## Serve it",
        *_verdict(serving),
        *(f"**Note.** {caveat}" for caveat in caveats),
        *_serving(shape, model, family, adapter_base, advice, image_args),
    ]
    return "\n\n".join(paragraphs) + "\n"


def publishable_drafter_name(source: str) -> str:
    """Return what the card calls the drafter that a run started from."""
    return ModelName.publishable(source).name or "a local drafter"


def rewrite_old_card(card: str, shape: DrafterShape) -> str:
    """Rewrite an earlier release's card, which names local folders. Its figures are kept."""
    old = migrations.parse_old_card(card)
    figures = dict(old.figures)
    if STARTED_FROM in figures:
        figures[STARTED_FROM] = publishable_drafter_name(figures[STARTED_FROM])
    return model_card(shape, old.target, figures, old.family, old.revision, old.adapter_base)


def with_download_command(card: str, repo: str) -> str:
    """Adapt a card for readers on the Hub, who have no folder yet."""
    download = f'hf download {shlex.quote(repo)} --local-dir drafter\nexport DRAFTER="$PWD/drafter"'
    return card.replace(_SET_DRAFTER, download)


# The card's sections, each as a list of paragraphs


def _introduction(shape: DrafterShape, model: ModelName, family: str | None) -> list[str]:
    front_matter: dict[str, Any] = {"tags": ["speculative-decoding", shape.variant, "ds_dflash"]}
    if model.name:
        front_matter["base_model"] = model.name
        name = _code(model.name)
    else:
        name = f"a local {family} model" if family else "a local model"
    layers = ", ".join(map(str, shape.target_layer_ids))
    window = f", with a sliding window of {shape.sliding_window:,}" if shape.sliding_layers else ""
    return [
        f"---\n{yaml.safe_dump(front_matter)}---",
        f"# {variant_class(shape.variant).title} drafter for {name}",
        f"From ds_dflash {ds_dflash.__version__}. This {shape.num_layers}-layer model proposes"
        f" {shape.draft_tokens} tokens at a time from the outputs of the target's layers {layers}"
        f"{window}."
        " It uses the target's embedding and head, and generates no text alone.",
    ]


def _tables(
    figures: Figures,
    serving: Sequence[ServingFigures],
    by_depth: Sequence[DepthFigures],
    settings: Mapping[str, Any],
) -> list[str]:
    paragraphs = []
    if figures:
        cells = {_cell(label): _figure(value) for label, value in figures.items()}
        limits = (
            "These figures hold for prompts like those of its training. On others it accepts less,"
            " and may be slower than no drafter."
        )
        if serving and Advice.of(serving).pays:
            limits += " A faster engine may gain less from it."
        paragraphs += ["## Measured", _table("Figure", cells), *_speedups(serving), limits]
        paragraphs += ["### By depth", *_depths(by_depth)]
    if settings:
        cells = {_code(key): _setting(value) for key, value in settings.items()}
        paragraphs += ["## Training", _table("Setting", cells)]
    return paragraphs


def _speedups(serving: Sequence[ServingFigures]) -> list[str]:
    if not serving:
        return []
    lines = [
        "| Requests at a time | Draft tokens | Accepted length | Speed-up | Advised |",
        "|---|---|---|---|---|",
    ]
    for figures in serving:
        cells = [
            str(figures["batch_size"]),
            str(figures["draft_tokens"]),
            with_interval(figures["accepted_length"], figures["accepted_length_interval"]),
            with_interval(figures["speedup"], figures["speedup_interval"], "x"),
            "yes" if figures["recommended_draft_tokens"] else "no",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return [
        "In ds-dflash's own engine, with the settings that it would give vLLM. The brackets hold"
        " 95% confidence intervals.",
        "\n".join(lines),
        *timing_notes(serving),
    ]


def _depths(by_depth: Sequence[DepthFigures]) -> list[str]:
    if not by_depth:
        return [
            "How deep into a conversation the drafter holds was not measured: find out with"
            " `ds-dflash eval --depth N`."
        ]
    paragraphs = [describe_reach(by_depth)]
    paragraphs += [f"**Warning.** {note}" for note in fall_notes(by_depth)]
    if len(by_depth) == 1:
        return paragraphs
    lines = ["| Depth in tokens | Requests | Rounds | Accepted length |", "|---|---|---|---|"]
    for figures in by_depth:
        cells = [
            describe_range(figures),
            f"{figures['requests']:,}",
            f"{figures['rounds']:,}",
            with_interval(figures["accepted_length"], figures["accepted_length_interval"]),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return [*paragraphs, "\n".join(lines), f"![Accepted length by depth]({PLOT})"]


def _first_commands(model: ModelName, image_args: Mapping[str, Any] | None) -> list[str]:
    paragraphs = [
        "## Before you run a command",
        "The commands below find the drafter through a variable.",
        _fenced("sh", _SET_DRAFTER),
    ]
    if not model.name:
        paragraphs.append(
            "Export `TARGET` too, as the folder of the model that the drafter was trained for."
        )
    command = f"ds-dflash eval --target {model.in_shell} --drafter {DRAFTER} --prompts FILE"
    if image_args:
        command += f" --image-args {shlex.quote(json.dumps(image_args))}"
    return [*paragraphs, "## Measure it on your prompts", _fenced("sh", command)]


def _verdict(serving: Sequence[ServingFigures]) -> list[str]:
    if not serving:
        return ["Whether this drafter pays was not measured: find out with `ds-dflash eval`."]
    if Advice.of(serving).pays:
        return []
    return [
        "**This drafter did not pay where it was measured. Serve the model without it,** unless"
        " `ds-dflash eval --endpoint` finds a speed-up with one of these commands."
    ]


def _serving(
    shape: DrafterShape,
    model: ModelName,
    family: str | None,
    adapter_base: str | None,
    advice: Advice,
    image_args: Mapping[str, Any] | None,
) -> list[str]:
    draft_tokens = advice.proposed_tokens
    if not advice.pays:
        advice = Advice.fixed(draft_tokens, advice.draft_sampling)
    paragraphs = [f"{engine_support(shape, family)}."]
    paragraphs += [f"**Warning.** {warning}" for warning in engine_warnings(shape, family)]
    if adapter_base:
        base_name = ModelName.publishable(adapter_base).name
        base = _code(base_name) if base_name else "a local model"
        paragraphs += [
            f"The target is a LoRA adapter of {base}. Serve the two merged, as they were in"
            " training:",
            _fenced("python", merge_code(model)),
        ]
        model = ModelName(MERGED_TARGET)

    unsuited = scale_mismatches(shape, family)
    unsuited += [engine for engine, can in can_serve(family).items() if can is False]
    if VLLM not in unsuited:
        paragraphs += [
            "### vLLM",
            _VLLM_VERSIONS,
            *window_notes(shape, VLLM),
            _fenced("sh", vllm_command(model, shape, advice, image_args)),
        ]
    if variant_class(shape.variant).only_vllm:
        return paragraphs
    if SGLANG not in unsuited:
        paragraphs += [
            "### SGLang",
            "SGLang has one draft length at every concurrency, and may not sample its drafts. So it"
            " may gain less than vLLM, and with many requests at a time it may be slower.",
            *window_notes(shape, SGLANG),
            _fenced("sh", sglang_command(model, shape, draft_tokens, image_args)),
        ]
    paragraphs += [
        "### llama.cpp",
        f"The ds_dflash tests ran these commands with {LLAMA_CPP} on a CPU, for"
        " SmolLM2-135M-Instruct and each variant. On equal responses, its accepted length was"
        " within 2% of ds-dflash eval's. This drafter was not among them.",
        _fenced("sh", llama_cpp_commands(model, shape, draft_tokens)),
    ]
    if family in IMAGE_FAMILIES:
        paragraphs.append(
            "That server takes only text. For images it needs the target's vision encoder in"
            " `--mmproj`, which has not been run with a drafter."
        )
    auto_class = transformers_class(family)
    if shape.variant == "dflash" and auto_class and TRANSFORMERS not in unsuited:
        paragraphs += [
            "### transformers",
            "The ds_dflash tests run this code on a CPU with a tiny model, and compare its draft"
            " tokens with ours.",
            *window_notes(shape, TRANSFORMERS),
            _fenced("python", transformers_code(model, auto_class)),
        ]
        if family in ONLY_WITH_ENCODER:
            paragraphs.append("For images, take the inputs from the target's `AutoProcessor`.")
    return paragraphs


# Markdown, with the user's text quoted so that it is never read as markup


def _table(heading: str, cells: Mapping[str, str]) -> str:
    lines = [f"| {key} | {cell} |" for key, cell in cells.items()]
    return "\n".join([f"| {heading} | Value |", "|---|---|", *lines])


def _backticks(text: str, fewest: int) -> str:
    """Return more backticks than any run in ``text``, so that the text cannot end its quoting."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(fewest, longest + 1)


def _fenced(language: str, code: str) -> str:
    fence = _backticks(code, 3)
    return f"{fence}{language}\n{code}\n{fence}"


def _code(text: str) -> str:
    line = " ".join(text.splitlines())
    quote = _backticks(line, 1)
    pad = " " if "`" in line or not line else ""
    return f"{quote}{pad}{line}{pad}{quote}"


def _cell(text: str) -> str:
    is_plain = re.fullmatch(r"[A-Za-z0-9 ,.:;%()/+'-]+", text) and "//" not in text
    return text if is_plain else _code(text).replace("|", "\\|")


def _figure(value: float | int | str) -> str:
    if isinstance(value, str):
        return _cell(value)
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.4g}"


def _setting(value: Any) -> str:
    return _cell(value if isinstance(value, str) else json.dumps(value))
