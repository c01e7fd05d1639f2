"""The commands and code that a model card gives for each engine.

They name no local folder, and take the folders from the variables DRAFTER and TARGET.
"""

import json
import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.variants import variant_class
from ds_dflash.exports.advice import Advice
from ds_dflash.exports.engines import graph_flags, image_flags, revision_flags, speculative_config

ONLY_WITH_ENCODER = ("idefics3", "smolvlm", "mistral3")
"""Families that transformers loads only with their vision encoder.

Qwen-VL is left out: transformers would give its drafter the positions of an image's grid.
"""
MERGED_TARGET = "./merged-target"
DRAFTER = '"$DRAFTER"'
_NAME_PART = r"\w(?:[\w.-]*\w)?"
_HUB_NAME = re.compile(rf"{_NAME_PART}/{_NAME_PART}", re.ASCII)
_FOLDER_IN_HUB_CACHE = re.compile(
    rf".*/models--({_NAME_PART})--({_NAME_PART})/snapshots/([0-9a-f]{{40}})", re.ASCII | re.DOTALL
)


@dataclass(frozen=True)
class ModelName:
    """A model as the card names it. With no name, commands use the folder in $TARGET."""

    name: str | None = None
    revision: str | None = None

    @classmethod
    def publishable(cls, model: str, revision: str | None = None) -> Self:
        """Name a model without giving away a local path.

        A Hub name is kept, a folder in the Hub's cache gets its Hub name, and any other gets none.
        """
        cached = _FOLDER_IN_HUB_CACHE.fullmatch(os.path.realpath(model))
        if cached:
            owner, name, commit = cached.groups()
            return cls(f"{owner}/{name}", commit)
        if _HUB_NAME.fullmatch(model) and not os.path.lexists(model):
            return cls(model, revision)
        return cls()

    @property
    def in_shell(self) -> str:
        """The model and its revision as arguments of a shell command."""
        return shlex.join([self.name, *revision_flags(self.revision)]) if self.name else '"$TARGET"'

    @property
    def in_python(self) -> str:
        """The model as a Python expression."""
        return repr(self.name) if self.name else 'os.environ["TARGET"]'

    @property
    def revision_argument(self) -> str:
        """The text that follows ``in_python`` in a call's arguments."""
        return f", revision={self.revision!r}" if self.revision else ""


def merge_code(adapter: ModelName) -> str:
    imports = "import ds_dflash" if adapter.name else "import os\n\nimport ds_dflash"
    arguments = f"{adapter.in_python}, {MERGED_TARGET!r}{adapter.revision_argument}"
    return f"{imports}\n\nds_dflash.merge_target({arguments})"


def vllm_command(
    target: ModelName, shape: DrafterShape, advice: Advice, image_args: Mapping[str, Any] | None
) -> str:
    # The variable stands outside the single quotes, so that the shell expands it.
    before, after = speculative_config(shape, "$DRAFTER", advice).split("$DRAFTER")
    config = shlex.quote(before) + DRAFTER + shlex.quote(after)
    quoted = map(shlex.quote, [*image_flags(image_args), *graph_flags(advice)])
    flags = " ".join([*quoted, "--speculative-config", config])
    return f"vllm serve {target.in_shell} {flags}"


def sglang_command(
    target: ModelName, shape: DrafterShape, draft_tokens: int, image_args: Mapping[str, Any] | None
) -> str:
    model = target.in_shell
    if image_args:
        model += f" --mm-process-config {shlex.quote(json.dumps({'image': image_args}))}"
    algorithm = variant_class(shape.variant).method.upper()
    return rf"""python -m sglang.launch_server --model-path {model} \
  --speculative-algorithm {algorithm} --speculative-num-draft-tokens {draft_tokens + 1} \
  --speculative-draft-model-path {DRAFTER}"""


def llama_cpp_commands(target: ModelName, shape: DrafterShape, draft_tokens: int) -> str:
    if target.name in (None, MERGED_TARGET):
        download = ""
        folder = target.in_shell
    else:
        download = f"hf download {target.in_shell} --local-dir target\n"
        folder = "target"
    method = variant_class(shape.variant).method
    return rf"""{download}python convert_hf_to_gguf.py {folder} --outtype bf16 --outfile target.gguf
python convert_hf_to_gguf.py {DRAFTER} \
  --target-model-dir {folder} --outtype bf16 --outfile drafter.gguf
llama-server -m target.gguf -md drafter.gguf -fa on --jinja \
  --spec-type draft-{method} --spec-draft-n-max {draft_tokens}"""


def transformers_class(family: str | None) -> str | None:
    """The class with which transformers loads such a target for a drafter, if there is one."""
    # Releases that recorded no family loaded every target with ``AutoModelForCausalLM``.
    if family is None or family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return "AutoModelForCausalLM"
    return "AutoModelForImageTextToText" if family in ONLY_WITH_ENCODER else None


def transformers_code(target: ModelName, auto_class: str) -> str:
    return f"""\
import os

from transformers import {auto_class}, AutoTokenizer, MuseGlimmerAssistantModel

name, folder = {target.in_python}, os.environ["DRAFTER"]
tokenizer = AutoTokenizer.from_pretrained(name{target.revision_argument})
target = {auto_class}.from_pretrained(name{target.revision_argument}, device_map="auto")
renames = {{"^fc": "encoder.fc", "^hidden_norm": "encoder.output_norm_enc"}}
drafter = MuseGlimmerAssistantModel.from_pretrained(folder, key_mapping=renames, \
dtype=target.dtype).to(target.device)
chat = [{{"role": "user", "content": "Why is the sky blue?"}}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, \
return_tensors="pt").to(target.device)
output = target.generate(**inputs, assistant_model=drafter, speculation_type="dflash", \
max_new_tokens=64)
print(tokenizer.decode(output[0]))"""
