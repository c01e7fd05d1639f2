"""The model card of an export: what was measured, how to serve it, and where an engine will disagree.

It is made to be published, so it names no local folder. Its commands take those from two variables.
"""

import json
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import ds_dflash
from ds_dflash import migrations
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.variants import variant_class
from ds_dflash.exports.engines import LLAMA_CPP, SGLANG, VLLM, can_serve, verdict
from ds_dflash.exports.hub_names import hub_name

_MERGED = "./merged-target"
_DRAFTER = '"$DRAFTER"'
_FIND_DRAFTER = 'export DRAFTER="$PWD"  # in the folder that holds this file'


@dataclass(frozen=True)
class _Target:
    """As the commands name it. With no name, it is the folder in the variable TARGET."""

    name: str | None = None
    revision: str | None = None

    @property
    def in_shell(self) -> str:
        return shlex.join([self.name, *_pinned(self.revision)]) if self.name else '"$TARGET"'

    @property
    def in_python(self) -> str:
        return repr(self.name) if self.name else 'os.environ["TARGET"]'

    @property
    def keyword(self) -> str:
        return f", revision={self.revision!r}" if self.revision else ""


def serve_command(
    shape: DrafterShape, target: str, folder: Path, revision: str | None = None
) -> str:
    """One vLLM command line for this machine. Its paths are absolute, so that they are never read as flags."""
    model = [str(Path(target).absolute()) if Path(target).is_dir() else target, *_pinned(revision)]
    return shlex.join(
        [
            "vllm",
            "serve",
            *model,
            "--speculative-config",
            _speculation(shape, str(folder.absolute())),
        ]
    )


def engine_warnings(shape: DrafterShape, family: str | None = None) -> list[str]:
    """Where an engine cannot serve this drafter, or computes another function and so accepts fewer tokens."""
    variant = variant_class(shape.variant)
    name, warnings = variant.title, list(variant.caveats)
    if unable := [engine for engine, can in can_serve(family).items() if can is False]:
        warnings.append(
            f"{' and '.join(unable)} cannot tap a {family} target's layers, and so cannot serve a drafter."
        )
    if shape.sample_from_anchor and not variant.sample_from_anchor:
        warnings.append(f"No engine serves {name} with sample_from_anchor; train it as dspark.")
    if (
        shape.embedding_scale != 1
        and not variant.vllm_scales_embedding
        and can_serve(family)[VLLM] is not False
    ):
        warnings.append(
            f"{VLLM} does not apply this target's embedding scale of {shape.embedding_scale:.4g} for {name},"
            " so it would accept fewer tokens. It applies it for DFlash2."
        )
    if shape.variant == "dflash" and shape.sliding_layers:
        warnings.append("transformers lets sliding layers see one position more than in training.")
    if shape.causal_layers and len(shape.causal_layers) < shape.num_layers:
        warnings.append(
            "transformers and llama.cpp ignore that this drafter's sliding layers are causal in a block."
        )
    if 0 < len(shape.sliding_layers) < shape.num_layers:
        warnings.append(
            "vLLM needs its V2 model runner, the default on a GPU, to mix sliding and full layers."
        )
    return warnings


def model_card(
    shape: DrafterShape,
    target: str,
    folder: Path,
    figures: Mapping[str, float | int | str],
    family: str | None = None,
    revision: str | None = None,
    adapter_base: str | None = None,
    settings: Mapping[str, Any] = {},
) -> str:
    """The export's README.md, which is the same in any ``folder``. ``settings`` are shown as they are."""
    variant, model = variant_class(shape.variant), _Target(*hub_name(target, revision) or ())
    about = {"base_model": model.name} if model.name else {}
    about_text = yaml.safe_dump(
        about | {"tags": ["speculative-decoding", shape.variant, "ds_dflash"]}
    )
    unnamed = f"a local {family} model" if family else "a local model"
    sections = [
        f"---\n{about_text}---",
        f"# {variant.title} drafter for {_code(model.name) if model.name else unnamed}",
        f"From ds_dflash {ds_dflash.__version__}. This {shape.num_layers}-layer model proposes {shape.draft_tokens}"
        f" tokens at a time from the outputs of the target's layers {', '.join(map(str, shape.target_layer_ids))}."
        " It uses the target's embedding and head, and generates no text alone.",
    ]
    if figures:
        sections += [
            "## Measured",
            _table("Figure", {_cell(key): _figure(value) for key, value in figures.items()}),
        ]
        sections.append(
            "These figures hold for prompts like those of its training. On others it accepts less, and may be slower"
            " than no drafter. A faster engine may gain less from it."
        )
    if settings:
        cells = {_code(key): _setting(value) for key, value in settings.items()}
        sections += ["## Training", _table("Setting", cells)]
    sections += [
        "## Before you run a command",
        "The commands below find the drafter through a variable.",
        _fenced("sh", _FIND_DRAFTER),
        *(
            []
            if model.name
            else [
                "Export `TARGET` too, as the folder of the model that the drafter was trained for."
            ]
        ),
        "## Measure it on your prompts",
        _fenced(
            "sh", f"ds-dflash eval --target {model.in_shell} --drafter {_DRAFTER} --prompts FILE"
        ),
        "## Serve it",
        f"{verdict(family)}.",
        *(f"**Warning.** {warning}" for warning in engine_warnings(shape, family)),
    ]
    if adapter_base:
        base = _code(found[0]) if (found := hub_name(adapter_base)) else "a local model"
        sections += [
            f"The target is a LoRA adapter of {base}. Serve the two merged, as they were in training:",
            _fenced("python", _merge(model)),
        ]
        model = _Target(_MERGED)
    commands = {
        VLLM: _vllm(model, shape),
        SGLANG: _sglang(model, variant.method, shape.draft_tokens),
    }
    for engine, command in commands.items():
        if can_serve(family)[engine] is not False:
            evidence = f"Not run by the ds_dflash project: the flags and file format follow the source of {engine}."
            sections += [f"### {engine.split()[0]}", evidence, _fenced("sh", command)]
    sections += [
        "### llama.cpp",
        f"The ds_dflash tests ran these commands with {LLAMA_CPP} on a CPU, for SmolLM2-135M-Instruct and each variant."
        " On equal responses, its accepted length was within 2% of ds-dflash eval's. This drafter was not among them.",
        _fenced("sh", _llama_cpp(model, variant.method, shape.draft_tokens)),
    ]
    if shape.variant == "dflash" and _is_causal_lm(family):
        sections += [
            "### transformers",
            "The ds_dflash tests run this code on a CPU with a tiny model, and compare its draft tokens with ours.",
            _fenced("python", _transformers(model)),
        ]
    return "\n\n".join(sections) + "\n"


def renewed(card: str, shape: DrafterShape, folder: Path) -> str:
    """Write today's card with the target and the figures of one that names local folders."""
    old = migrations.parse_old_card(card)
    figures = dict(old.figures)
    if "Started from" in figures:
        found = hub_name(figures["Started from"])
        figures["Started from"] = found[0] if found else "a local drafter"
    return model_card(
        shape, old.target, folder, figures, old.family, old.revision, old.adapter_base
    )


def naming_repository(card: str, repo: str) -> str:
    """For readers on the Hub, who have no folder yet."""
    download = f'hf download {shlex.quote(repo)} --local-dir drafter\nexport DRAFTER="$PWD/drafter"'
    return card.replace(_FIND_DRAFTER, download)


def _pinned(revision: str | None) -> list[str]:
    return [f"--revision={revision}"] if revision else []


def _is_causal_lm(family: str | None) -> bool:
    """Whether ``AutoModelForCausalLM`` loads it. It did so for all targets whose family was not recorded."""
    return family is None or family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def _speculation(shape: DrafterShape, drafter: str) -> str:
    method = variant_class(shape.variant).method
    return json.dumps(
        {"method": method, "model": drafter, "num_speculative_tokens": shape.draft_tokens}
    )


def _merge(adapter: _Target) -> str:
    imports = "import ds_dflash" if adapter.name else "import os\n\nimport ds_dflash"
    return f"{imports}\n\nds_dflash.merge_target({adapter.in_python}, {_MERGED!r}{adapter.keyword})"


def _vllm(target: _Target, shape: DrafterShape) -> str:
    speculation = _DRAFTER.join(map(shlex.quote, _speculation(shape, "$DRAFTER").split("$DRAFTER")))
    return f"vllm serve {target.in_shell} --speculative-config {speculation}"


def _sglang(target: _Target, method: str, tokens: int) -> str:
    return rf"""python -m sglang.launch_server --model-path {target.in_shell} \
  --speculative-algorithm {method.upper()} --speculative-num-draft-tokens {tokens + 1} \
  --speculative-draft-model-path {_DRAFTER}"""


def _llama_cpp(target: _Target, method: str, tokens: int) -> str:
    download, folder = f"hf download {target.in_shell} --local-dir target\n", "target"
    if target.name in (None, _MERGED):
        download, folder = "", target.in_shell
    return rf"""{download}python convert_hf_to_gguf.py {folder} --outtype bf16 --outfile target.gguf
python convert_hf_to_gguf.py {_DRAFTER} \
  --target-model-dir {folder} --outtype bf16 --outfile drafter.gguf
llama-server -m target.gguf -md drafter.gguf -fa on --jinja \
  --spec-type draft-{method} --spec-draft-n-max {tokens}"""


def _transformers(target: _Target) -> str:
    return f"""\
import os

from transformers import AutoModelForCausalLM, AutoTokenizer, MuseGlimmerAssistantModel

name, folder = {target.in_python}, os.environ["DRAFTER"]
tokenizer = AutoTokenizer.from_pretrained(name{target.keyword})
target = AutoModelForCausalLM.from_pretrained(name{target.keyword}, device_map="auto")
renames = {{"^fc": "encoder.fc", "^hidden_norm": "encoder.output_norm_enc"}}
drafter = MuseGlimmerAssistantModel.from_pretrained(folder, key_mapping=renames, dtype=target.dtype).to(target.device)
chat = [{{"role": "user", "content": "Why is the sky blue?"}}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(target.device)
output = target.generate(**inputs, assistant_model=drafter, speculation_type="dflash", max_new_tokens=64)
print(tokenizer.decode(output[0]))"""


def _table(heading: str, cells: Mapping[str, str]) -> str:
    rows = [f"| {key} | {cell} |" for key, cell in cells.items()]
    return "\n".join([f"| {heading} | Value |", "|---|---|", *rows])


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


def _setting(value: Any) -> str:
    return _cell(value if isinstance(value, str) else json.dumps(value))
