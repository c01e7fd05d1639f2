"""What ``eval`` is asked to measure. Each field is a flag of the command and an argument of ``ds_dflash.evaluate``."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, ValidationError, model_validator

from ds_dflash.config.data import Column, TemplateArgs
from ds_dflash.config.load import describe_fault, paths_as_text
from ds_dflash.config.section import NameOrFolder, Section
from ds_dflash.errors import UserError


class EvalOptions(Section):
    """A drafter, its target, some prompts, and how to decode them."""

    target: NameOrFolder
    """the target's Hub name or folder"""
    drafter: NameOrFolder
    """the drafter's folder or Hub name"""
    prompts: str = Field(min_length=1)
    """a file of prompts, or anything else that data.train can name"""
    limit: PositiveInt | None = None
    """use only this many prompts (default: all)"""
    max_new_tokens: int = Field(default=256, ge=2)
    """longest response; at least 2, as the first token is never drafted"""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy"""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """sample from the fewest tokens that hold this much probability"""
    top_k: PositiveInt | None = None
    """sample from this many of the likeliest tokens (default: all)"""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """for sampling"""
    precision: Literal["fp32", "bf16"] | None = None
    """fp32 or bf16 (default: bf16 on a GPU, fp32 on a CPU)"""
    device: str | None = None
    """cpu, cuda or cuda:N (default: a GPU if there is one)"""
    template_args: TemplateArgs = Field(default={})
    """variables for the chat template, as a JSON object such as {"enable_thinking": false}"""
    chat_template: str | None = None
    """a Jinja file to use in place of the tokenizer's template"""
    columns: dict[Column, str] = Field(default={})
    """your column names, as a JSON object such as {"prompt": "ask"}"""
    trust_remote_code: bool = False
    """run the Python code that comes with the target"""
    mlflow: str | None = None
    """log to this MLflow store; if empty, to MLFLOW_TRACKING_URI or ./mlflow.db"""
    experiment: str = Field(default="ds_dflash", min_length=1)
    """the MLflow experiment"""

    @model_validator(mode="after")
    def _filters_need_sampling(self) -> Self:
        if self.temperature == 0 and (self.top_k is not None or self.top_p < 1):
            raise ValueError("--top-p and --top-k do nothing in greedy decoding; add a --temperature above 0")
        return self


def validate_options(given: Mapping[str, Any]) -> EvalOptions:
    try:
        return EvalOptions.model_validate(paths_as_text(given))
    except ValidationError as error:
        fault = error.errors()[0]
        named = "".join(f"{flag(str(name))}: " for name in fault["loc"][:1])
        raise UserError(f"{named}{describe_fault(fault)}.") from None


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
