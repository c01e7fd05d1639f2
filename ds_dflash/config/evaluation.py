"""What ``eval`` is asked to measure. Each field is a flag of the command and an argument of ``ds_dflash.evaluate``."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveInt,
    PrivateAttr,
    ValidationError,
    field_validator,
    model_validator,
)

from ds_dflash.config.data import ChatTemplate, Column, Encoding, TemplateArgs
from ds_dflash.config.load import describe_fault, load_config, paths_as_text
from ds_dflash.config.models import Precision
from ds_dflash.config.parsing import check_size
from ds_dflash.config.section import Folder, NameOrFolder, Section, SourceName, Tokens
from ds_dflash.errors import UserError
from ds_dflash.redaction import texts_in

Item = TypeVar("Item")
Several = Annotated[
    list[Item],
    BeforeValidator(lambda given: given if isinstance(given, list) else [given]),
    AfterValidator(lambda items: list(dict.fromkeys(items))),
]
"""One or more, each once."""
# What ``--config`` may give, and its key there.
_KEYS = {
    **{
        name: f"data.{name}"
        for name in ("template_args", "chat_template", "columns", "system", "encoding")
    },
    **{name: f"target.{name}" for name in ("revision", "trust_remote_code", "precision")},
    **{name: f"generate.{name}" for name in ("temperature", "top_p", "top_k")},
    **{"target": "target.model", "drafter": "output_dir", "prompts": "data.eval", "seed": "seed"},
    **{
        "max_bad_share": "data.max_bad_share",
        "experiment": "mlflow.experiment",
        "mlflow": "mlflow.tracking_uri",
    },
}


class EvalOptions(Section):
    """Drafters, their target, sets of prompts, and how to decode them."""

    config: Folder | None = None
    """a run config, which gives the target, the drafter, data.eval as the prompts, the template and the sampling"""
    target: NameOrFolder
    """the target's Hub name or folder"""
    revision: Annotated[str | None, Field(min_length=1)] = None
    """the target's branch, tag or commit on the Hub (default: its main branch)"""
    drafter: Several[NameOrFolder] = Field(min_length=1)
    """a drafter's folder or Hub name, or a checkpoint; may be given again"""
    prompts: Several[SourceName] = Field(min_length=1)
    """a file of prompts, or anything else that data.train can name; may be given again"""
    draft_tokens: Several[PositiveInt] = Field(default=[])
    """draft lengths to compare (default: the one that the drafter was trained for)"""
    batch_size: Several[Annotated[int, Field(gt=0, le=4096)]] = Field(default=[1], min_length=1)
    """numbers of sequences at a time for which to measure the speed-up (default: 1)"""
    per_prompt: Folder | None = None
    """write each prompt's response and accepted length to this JSONL file"""
    limit: PositiveInt | None = None
    """use only this many prompts (default: all)"""
    max_new_tokens: int = Field(default=256, ge=2)
    """longest response; at least 2, as the first token is never drafted"""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy"""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """sample from the fewest tokens that hold this much probability"""
    top_k: Tokens | None = None
    """sample from this many of the likeliest tokens (default: all)"""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """for sampling"""
    precision: Precision | None = None
    """fp32, bf16, or fp8 for the target (default: bf16 on a GPU, fp32 on a CPU)"""
    device: str | None = None
    """cpu, cuda or cuda:N (default: a GPU if there is one)"""
    no_compile: bool = False
    """on a GPU, start sooner and decode more slowly"""
    template_args: TemplateArgs = Field(default={})
    """variables for the chat template, as a JSON object such as {"enable_thinking": false}"""
    chat_template: ChatTemplate | None = None
    """a Jinja file to use in place of the tokenizer's template"""
    columns: dict[Column, str | None] = Field(default={})
    """your column names, as a JSON object such as {"prompt": "ask"}"""
    system: Annotated[str | None, Field(min_length=1)] = None
    """a system prompt for every chat that has none of its own"""
    encoding: Encoding | None = None
    """the encoding of the files of prompts that are not Unicode, such as cp1252"""
    max_bad_share: float = Field(default=0.1, ge=0, le=1)
    """stop if more than this share of the rows that are read, and over ten, are bad; 0 allows none"""
    trust_remote_code: bool = False
    """run the Python code that comes with the target"""
    mlflow: str | None = Field(default=None, repr=False)
    """log to this MLflow store; if empty, to MLFLOW_TRACKING_URI or ./mlflow.db"""
    experiment: str = Field(default="ds_dflash", min_length=1)
    """the MLflow experiment; if left out, MLFLOW_EXPERIMENT_NAME or MLFLOW_EXPERIMENT_ID may name it"""
    _keys: dict[str, str] = PrivateAttr(default={})

    def name(self, option: str) -> str:
        """Where the user would change it: the config's key, or the flag."""
        return self._keys.get(option) or flag(option)

    def with_flags(self, message: str) -> str:
        """The loaders name the keys of a run config, also for what was given as a flag."""
        names = {key: self.name(option) for option, key in _KEYS.items() if "." in key}
        names["generate.context_tokens"] = "--max-new-tokens"
        if "trust_remote_code" not in self._keys:
            names["target.trust_remote_code=true"] = "--trust-remote-code"
        # A longer match wins, so what the user typed stays as it is.
        typed = [
            text
            for text in texts_in(self.model_dump(mode="json"))
            if any(key in text for key in names)
        ]
        words = "|".join(map(re.escape, sorted([*typed, *names], key=len, reverse=True)))
        return re.sub(
            rf"(?<![\w/.-])({words})(?![\w/-]|\.\w)",
            lambda found: names.get(found[0], found[0]),
            message,
        )

    @field_validator("per_prompt")
    @classmethod
    def _can_be_made(cls, path: Path | None) -> Path | None:
        if path is not None and path.exists():
            raise ValueError(f"{path} exists already; name a new file")
        if path is not None and not path.parent.is_dir():
            raise ValueError(f"{path.parent} is not a folder")
        return path

    @model_validator(mode="after")
    def _filters_need_sampling(self) -> Self:
        if self.temperature == 0 and (self.top_k is not None or self.top_p < 1):
            raise ValueError(
                "--top-p and --top-k do nothing in greedy decoding; add a --temperature above 0"
            )
        return self


def validate_options(given: Mapping[str, Any]) -> EvalOptions:
    """What is None counts as not given."""
    check_size(given, "The list of options")
    given = {name: value for name, value in paths_as_text(given).items() if value is not None}
    flagged = {name for name, value in given.items() if (name, value) != ("mlflow", "")}
    flagged |= {"revision"} if "target" in given else set()
    keys = {name: key for name, key in _KEYS.items() if "config" in given and name not in flagged}
    try:
        options = EvalOptions.model_validate(_from_config(given) | given)
    except ValidationError as error:
        fault = error.errors()[0]
        given_as = {} if fault["type"] == "missing" else keys
        named = "".join(
            f"{given_as.get(name) or flag(name)}: " for name in map(str, fault["loc"][:1])
        )
        key = " as data.eval" if fault["loc"] == ("prompts",) else ""
        ours = {
            "missing": f"it is required, unless --config gives it{key}",
            "extra_forbidden": "no such option",
        }
        raise UserError(f"{named}{ours.get(fault['type']) or describe_fault(fault)}.") from None
    options._keys = keys
    return options


def _from_config(given: dict[str, Any]) -> dict[str, Any]:
    if "config" not in given:
        return {}
    config = load_config(given["config"])
    found = config.data.model_dump(include=set(EvalOptions.model_fields))
    found |= {
        "target": config.target.model,
        "trust_remote_code": config.target.trust_remote_code,
        "seed": config.seed,
    }
    found |= {"drafter": str(config.folder.drafter), "prompts": config.data.eval}
    found |= {"precision": config.target.precision}
    found |= config.mlflow.model_dump(include={"experiment"}, exclude_unset=True)
    found |= {} if "target" in given else {"revision": config.target.revision}
    if config.generate.temperature and "temperature" not in given:
        found |= config.generate.model_dump(include={"temperature", "top_p", "top_k"})
    if given.get("mlflow") == "":
        given["mlflow"] = config.mlflow.tracking_uri or ""
    return {name: value for name, value in found.items() if value is not None}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
