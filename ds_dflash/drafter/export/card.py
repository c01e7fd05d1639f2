"""The model card of an export: what was measured, how to serve it, and where an engine will disagree."""

import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ds_dflash.drafter.export.engines import SGLANG, VLLM, can_serve, verdict
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.variants import variant_class

_MERGED = "./merged-target"


def serve_command(shape: DrafterShape, target: str, folder: Path, revision: str | None = None) -> str:
    """One vLLM command line."""
    method = variant_class(shape.variant).method
    speculation = {"method": method, "model": str(folder.absolute()), "num_speculative_tokens": shape.draft_tokens}
    model = [_locate(target), *_pinned(revision)]
    return shlex.join(["vllm", "serve", *model, "--speculative-config", json.dumps(speculation)])


def engine_warnings(shape: DrafterShape, family: str | None = None) -> list[str]:
    """Where an engine cannot serve this drafter, or computes another function and so accepts fewer tokens."""
    variant = variant_class(shape.variant)
    name, warnings = variant.title, list(variant.caveats)
    if unable := [engine for engine, can in can_serve(family).items() if can is False]:
        warnings.append(f"{' and '.join(unable)} cannot tap a {family} target's layers, and so cannot serve a drafter.")
    if shape.sample_from_anchor and not variant.sample_from_anchor:
        warnings.append(f"No engine serves {name} with sample_from_anchor; train it as dspark.")
    if shape.embedding_scale != 1 and not variant.vllm_scales_embedding and can_serve(family)[VLLM] is not False:
        warnings.append(
            f"{VLLM} does not apply this target's embedding scale of {shape.embedding_scale:.4g} for {name},"
            " so it would accept fewer tokens. It applies it for DFlash2."
        )
    if shape.variant == "dflash" and shape.sliding_layers:
        warnings.append("transformers lets sliding layers see one position more than in training.")
    if shape.causal_layers and len(shape.causal_layers) < shape.num_layers:
        warnings.append("transformers and llama.cpp ignore that this drafter's sliding layers are causal in a block.")
    if 0 < len(shape.sliding_layers) < shape.num_layers:
        warnings.append("vLLM needs its V2 model runner, the default on a GPU, to mix sliding and full layers.")
    return warnings


def model_card(
    shape: DrafterShape,
    target: str,
    folder: Path,
    figures: Mapping[str, float | int | str],
    family: str | None = None,
    revision: str | None = None,
    adapter_base: str | None = None,
) -> str:
    """The export's README.md. Its paths are absolute, so that they work from anywhere and are never read as flags."""
    variant, drafter = variant_class(shape.variant), str(folder.absolute())
    sections = [
        f"---\ntags: [speculative-decoding, {shape.variant}]\n---",
        f"# {variant.title} drafter for {_code(target)}",
        f"Trained with ds_dflash. This {shape.num_layers}-layer model proposes {shape.draft_tokens} tokens at a time"
        f" from the outputs of the target's layers {', '.join(map(str, shape.target_layer_ids))}. It uses the target's"
        " embedding and head, and generates no text alone.",
    ]
    if figures:
        rows = [f"| {_cell(key)} | {_figure(value)} |" for key, value in figures.items()]
        sections += ["## Measured", "\n".join(["| Figure | Value |", "|---|---|", *rows])]
    measure = [
        "ds-dflash",
        "eval",
        "--target",
        _locate(target),
        *_pinned(revision),
        "--drafter",
        drafter,
        "--prompts",
        "FILE",
    ]
    sections += [
        "## Measure it on your prompts",
        _fenced("sh", shlex.join(measure)),
        "## Serve it",
        f"{verdict(family)}.",
        *(f"**Warning.** {warning}" for warning in engine_warnings(shape, family)),
    ]
    if adapter_base:
        sections += [
            f"The target is a LoRA adapter of {_code(adapter_base)}. Serve the two merged, as they were in training:",
            _fenced("python", _merge(target, revision)),
        ]
        target, revision = _MERGED, None
    commands = {
        VLLM: serve_command(shape, target, folder, revision),
        SGLANG: _sglang(target, revision, drafter, variant.method, shape.draft_tokens),
    }
    for engine, command in commands.items():
        if can_serve(family)[engine] is not False:
            evidence = f"Not run by the ds_dflash project: the flags and file format follow the source of {engine}."
            sections += [f"### {engine.split()[0]}", evidence, _fenced("sh", command)]
    sections += [
        "### llama.cpp",
        "Not run by the ds_dflash project: the flags follow llama.cpp's documentation.",
        _fenced("sh", _llama_cpp(target, revision, drafter, variant.method, shape.draft_tokens)),
    ]
    if shape.variant == "dflash" and _is_causal_lm(family):
        sections += [
            "### transformers",
            "The ds_dflash tests run this code on a CPU with a tiny model, and compare its draft tokens with ours.",
            _fenced("python", _transformers(target, revision, drafter)),
        ]
    return "\n\n".join(sections) + "\n"


def _locate(target: str) -> str:
    return str(Path(target).absolute()) if Path(target).is_dir() else target


def _pinned(revision: str | None) -> list[str]:
    return [f"--revision={revision}"] if revision else []


def _keyword(revision: str | None) -> str:
    return f", revision={revision!r}" if revision else ""


def _is_causal_lm(family: str | None) -> bool:
    """Whether ``AutoModelForCausalLM`` loads it. It did so for all targets whose family was not recorded."""
    return family is None or family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def _merge(adapter: str, revision: str | None) -> str:
    return f"""\
import ds_dflash

ds_dflash.merge_target({_locate(adapter)!r}, {_MERGED!r}{_keyword(revision)})"""


def _sglang(target: str, revision: str | None, drafter: str, method: str, tokens: int) -> str:
    return rf"""python -m sglang.launch_server --model-path {shlex.join([_locate(target), *_pinned(revision)])} \
  --speculative-algorithm {method.upper()} --speculative-num-draft-tokens {tokens + 1} \
  --speculative-draft-model-path {shlex.quote(drafter)}"""


def _llama_cpp(target: str, revision: str | None, drafter: str, method: str, tokens: int) -> str:
    download, folder = f"hf download {shlex.join([target, *_pinned(revision)])} --local-dir target\n", "target"
    if Path(target).is_dir() or target == _MERGED:
        download, folder = "", shlex.quote(_locate(target))
    return rf"""{download}python convert_hf_to_gguf.py {folder} --outtype bf16 --outfile target.gguf
python convert_hf_to_gguf.py {shlex.quote(drafter)} \
  --target-model-dir {folder} --outtype bf16 --outfile drafter.gguf
llama-server -m target.gguf -md drafter.gguf -fa on --jinja \
  --spec-type draft-{method} --spec-draft-n-max {tokens}"""


def _transformers(target: str, revision: str | None, drafter: str) -> str:
    return f"""\
from transformers import AutoModelForCausalLM, AutoTokenizer, MuseGlimmerAssistantModel

name, folder = {_locate(target)!r}, {drafter!r}
tokenizer = AutoTokenizer.from_pretrained(name{_keyword(revision)})
target = AutoModelForCausalLM.from_pretrained(name{_keyword(revision)}, device_map="auto")
renames = {{"^fc": "encoder.fc", "^hidden_norm": "encoder.output_norm_enc"}}
drafter = MuseGlimmerAssistantModel.from_pretrained(folder, key_mapping=renames, dtype=target.dtype).to(target.device)
chat = [{{"role": "user", "content": "Why is the sky blue?"}}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(target.device)
output = target.generate(**inputs, assistant_model=drafter, speculation_type="dflash", max_new_tokens=64)
print(tokenizer.decode(output[0]))"""


def _ticks(text: str, fewest: int) -> str:
    """More backticks than any run in ``text``, so that it cannot close its own quotation."""
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])


def _fenced(language: str, code: str) -> str:
    return f"{_ticks(code, 3)}{language}\n{code}\n{_ticks(code, 3)}"


def _code(text: str) -> str:
    line = " ".join(text.splitlines())
    pad = " " if "`" in line or not line else ""
    return f"{_ticks(line, 1)}{pad}{line}{pad}{_ticks(line, 1)}"


def _cell(text: str) -> str:
    plain = re.fullmatch(r"[A-Za-z0-9 ,.:;%()/+'-]+", text) and "//" not in text
    return text if plain else _code(text).replace("|", "\\|")


def _figure(value: float | int | str) -> str:
    if isinstance(value, str):
        return _cell(value)
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.4g}"
