"""The options of ``eval``. Each is a flag of the command and an argument of ``evaluate``."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from ds_dflash.config.data import ChatTemplate, Column, Encoding, Folders, TemplateArgs
from ds_dflash.config.generation import SAMPLING_KEYS
from ds_dflash.config.load import IGNORE_TRAIN, describe_fault, load_config, paths_as_text
from ds_dflash.config.models import Precision
from ds_dflash.config.parsing import check_size
from ds_dflash.config.schema import RunConfig
from ds_dflash.config.section import Folder, NameOrFolder, Section, SourceName
from ds_dflash.errors import UserError
from ds_dflash.redaction import is_http_url, split_secrets

Item = TypeVar("Item")
Several = Annotated[
    list[Item],
    BeforeValidator(lambda given: given if isinstance(given, list) else [given]),
    AfterValidator(lambda items: list(dict.fromkeys(items))),
]
"""One value or a list of them, without repeats."""
_CONFIG_KEYS = {
    "target": "target.model",
    "revision": "target.revision",
    "trust_remote_code": "target.trust_remote_code",
    "precision": "target.precision",
    "image_args": "target.image_args",
    "drafter": "output_dir",
    "prompts": "data.eval",
    "template_args": "data.template_args",
    "chat_template": "data.chat_template",
    "columns": "data.columns",
    "system": "data.system",
    "encoding": "data.encoding",
    "image_folders": "data.image_folders",
    "fetch_images": "data.fetch_images",
    "max_bad_share": "data.max_bad_share",
    "temperature": "generate.temperature",
    "top_p": "generate.top_p",
    "top_k": "generate.top_k",
    "seed": "seed",
    "experiment": "mlflow.experiment",
    "mlflow": "mlflow.tracking_uri",
}
"""The options that ``--config`` may give, with their keys in the run config."""
CUTS_NEED_SAMPLING = (
    "--top-p and --top-k do nothing in greedy decoding; add a --temperature above 0."
)
_READING_OPTIONS = (
    "template_args",
    "chat_template",
    "columns",
    "system",
    "encoding",
    "image_folders",
    "fetch_images",
)
"""The options that decide how records become token ids."""
_SERVER_OPTIONS = ("baseline_endpoint", "served_model", "api_key_env", "waves")


class BelowThreshold(UserError):
    """A figure is below ``--min-accepted-length`` or ``--min-speedup``. The message says which."""

    def __init__(self, message: str, reports: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.reports = list(reports)
        """All the reports, also those that pass."""


class EvalOptions(Section):
    """Drafters, their target, sets of prompts, and how to decode them.

    A field's docstring is its flag's help, in which a line break counts as a space.
    """

    config: Folder | None = None
    """a run config, which gives the target, the drafter, the template and the sampling, and as the
    prompts data.eval or else the conversations that the run held out"""
    target: NameOrFolder
    """the target's Hub name or folder"""
    revision: Annotated[str | None, Field(min_length=1)] = None
    """the target's branch, tag or commit on the Hub (default: its main branch)"""
    drafter: Several[NameOrFolder] = Field(default=[], min_length=1)
    """a drafter's folder or Hub name, or a checkpoint; may be given again"""
    prompts: Several[SourceName] = Field(default=[], min_length=1)
    """a file of prompts, or anything else that data.train can name; may be given again"""
    endpoint: str | None = None
    """measure the vLLM, SGLang or llama.cpp at this URL, such as http://host:8000/v1; with a
    --drafter it is compared with our own decoder"""
    baseline_endpoint: str | None = None
    """the same server without a drafter, for the speed-up of --endpoint"""
    served_model: Annotated[str | None, Field(min_length=1)] = None
    """the model to ask the servers for (default: the target, or else their only one)"""
    api_key_env: str | None = Field(default=None, repr=False)
    """the environment variable that holds the servers' key (default: none is sent)"""
    draft_tokens: Several[PositiveInt] = Field(default=[])
    """draft lengths to compare (default: the one that the drafter was trained for)"""
    draft_sampling: Literal["probabilistic", "greedy"] | None = None
    """probabilistic or greedy: how drafts are chosen when the target samples (default: both are
    measured, and the better is taken)"""
    batch_size: Several[Annotated[int, Field(gt=0, le=4096)]] = Field(default=[1], min_length=1)
    """numbers of sequences at a time for which to measure the speed-up (default: 1)"""
    waves: PositiveInt = 32
    """with --endpoint, measure at most so many times --batch-size requests; more take longer and
    narrow the intervals"""
    depth: Several[PositiveInt] = Field(default=[])
    """also ask each request behind earlier turns, made of the set's other requests, that bring its
    prompt to about so many tokens"""
    min_accepted_length: PositiveFloat | None = None
    """exit with status 1, after the report, if an accepted length is below this"""
    min_speedup: PositiveFloat | None = None
    """exit with status 1, after the report, if a speed-up is below this"""
    per_prompt: Folder | None = None
    """write each prompt's response and accepted length to this JSONL file"""
    limit: PositiveInt | None = None
    """use only the first so many requests of each set (default: all)"""
    shuffle: bool = False
    """have --limit take conversations from all over each set, chosen by --seed"""
    max_new_tokens: int = Field(default=256, ge=2)
    """longest response; at least 2, as the first token is never drafted"""
    temperature: NonNegativeFloat | None = None
    """0 is greedy (default: as each request says, else as the target's generation_config.json
    does, else 0)"""
    top_p: float | None = Field(default=None, gt=0, le=1)
    """sample from the fewest tokens that hold this much probability (default: likewise, else 1)"""
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    """sample from this many of the likeliest tokens; 0 keeps all (default: likewise, else 0)"""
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
    image_args: dict[str, JsonValue] | None = None
    """what the server gives the target's image processor, as a JSON object (default: what the
    drafter was trained with)"""
    chat_template: ChatTemplate | None = None
    """a Jinja file to use in place of the tokenizer's template"""
    columns: dict[Column, str | None] = Field(default={})
    """your column names, as a JSON object such as {"prompt": "ask"}"""
    system: Annotated[str | None, Field(min_length=1)] = None
    """a system prompt for every chat that has none of its own"""
    encoding: Encoding | None = None
    """the encoding of the files of prompts that are not Unicode, such as cp1252"""
    image_folders: Folders = ()
    """further folders in which the prompts may name image files, beside their own"""
    fetch_images: bool = False
    """download the images that prompts name by an http(s) URL"""
    max_bad_share: float = Field(default=0.1, ge=0, le=1)
    """stop if more than this share of the records that are read, and over ten, are bad; 0 allows
    none"""
    trust_remote_code: bool = False
    """run the Python code that comes with the target"""
    mlflow: str | None = Field(default=None, repr=False)
    """log to this MLflow store; if empty, to MLFLOW_TRACKING_URI or ./mlflow.db"""
    experiment: str = Field(default="ds_dflash", min_length=1)
    """the MLflow experiment; if left out, MLFLOW_EXPERIMENT_NAME or MLFLOW_EXPERIMENT_ID may name
    it"""
    _config_keys: dict[str, str] = PrivateAttr(default={})
    """For each option that ``--config`` decides and no flag overrides, its key in that config."""

    @property
    def given_sampling(self) -> dict[str, float]:
        """The sampling values that flags or the config's keys set for all requests."""
        return self.model_dump(include=set(SAMPLING_KEYS), exclude_none=True)

    @property
    def has_cut_flag(self) -> bool:
        """Whether ``--top-p`` or ``--top-k`` is given so as to leave tokens out."""
        cuts = {"top_p": (self.top_p or 1) < 1, "top_k": (self.top_k or 0) > 0}
        return any(is_cut and not self.is_from_config(option) for option, is_cut in cuts.items())

    def is_from_config(self, option: str) -> bool:
        """Whether ``--config`` decides this option."""
        return option in self._config_keys

    def name(self, option: str) -> str:
        """Where the user would change this option: its key in their config, or else its flag."""
        return self._config_keys.get(option) or flag(option)

    def setting_names(self) -> dict[str, str]:
        """What messages should call the run config's keys, for ``errors.using_setting_names``."""
        names = {key: self.name(option) for option, key in _CONFIG_KEYS.items()}
        names["generate.context_tokens"] = flag("max_new_tokens")
        if "trust_remote_code" not in self._config_keys:
            names["target.trust_remote_code=true"] = flag("trust_remote_code")
        return names

    @field_validator("draft_tokens", "batch_size", "depth", mode="before")
    @classmethod
    def _has_no_commas(cls, given: Any) -> Any:
        words = given if isinstance(given, list) else [given]
        if any(isinstance(word, str) and "," in word for word in words):
            raise ValueError("write numbers without commas, and several with spaces, as in 1 8")
        return given

    @field_validator("per_prompt")
    @classmethod
    def _is_new_file(cls, path: Path | None) -> Path | None:
        if path is not None and path.exists():
            raise ValueError(f"{path} exists already; name a new file")
        if path is not None and not path.parent.is_dir():
            raise ValueError(f"{path.parent} is not a folder")
        return path

    @field_validator("endpoint", "baseline_endpoint")
    @classmethod
    def _is_a_plain_url(cls, url: str) -> str:
        if split_secrets(url)[1] or "?" in url:
            # The address is in every report and error.
            raise ValueError("must have no user, password or query; give a key by --api-key-env")
        if not is_http_url(url):
            raise ValueError("must be a URL such as http://host:8000/v1")
        return url.rstrip("/").removesuffix("/chat/completions")

    @model_validator(mode="after")
    def _suit_what_is_measured(self) -> Self:
        if self.endpoint is None:
            for option in _SERVER_OPTIONS:
                if option in self.model_fields_set:
                    raise ValueError(f"{flag(option)} does nothing without an --endpoint")
            if not self.drafter:
                raise ValueError("--drafter: it is required, unless --config gives it")
        elif len(self.drafter) > 1 or len(self.draft_tokens) > 1:
            raise ValueError("--endpoint is compared with one --drafter at one --draft-tokens")
        elif (self.draft_tokens or self.draft_sampling) and not self.drafter:
            raise ValueError(
                "--draft-tokens and --draft-sampling do not change a server; they say what to "
                "compare it with, and so need a --drafter"
            )
        elif self.per_prompt is not None:
            raise ValueError("--per-prompt is for our own decoder; leave it or --endpoint out")
        elif self.min_speedup is not None and self.baseline_endpoint is None:
            raise ValueError("--min-speedup needs a --baseline-endpoint beside the --endpoint")
        return self

    @model_validator(mode="after")
    def _shuffle_needs_a_limit(self) -> Self:
        if self.shuffle and self.limit is None:
            raise ValueError("--shuffle does nothing when all requests are measured; add a --limit")
        return self


def validate_options(given: Mapping[str, Any]) -> EvalOptions:
    """Validate the given options, on top of those that ``config`` gives. None means not given."""
    check_size(given, "The list of options")
    flags = {name: value for name, value in paths_as_text(given).items() if value is not None}
    from_config: dict[str, Any] = {}
    config_keys: dict[str, str] = {}
    try:
        if "config" in flags:
            from_config = _options_from_config(flags)
            if flags.get("mlflow") == "":
                # A bare --mlflow only turns logging on, and leaves the address to the config.
                del flags["mlflow"]
            overridden = set(flags)
            if "target" in flags:
                overridden |= {"revision", "image_args"}
            config_keys = {
                name: key for name, key in _CONFIG_KEYS.items() if name not in overridden
            }
        options = EvalOptions.model_validate(from_config | flags)
    except ValidationError as error:
        raise UserError(_describe(error.errors()[0], config_keys)) from None
    options._config_keys = config_keys
    if options.temperature == 0 and options.has_cut_flag:
        raise UserError(CUTS_NEED_SAMPLING)
    if not options.prompts:
        _check_held_out_is_meant(flags)
    return options


def override_remedy(words: Iterable[str]) -> str | None:
    """If one of the words is a ``section.key=value`` of a run, say what ``eval`` takes for it."""
    options = {key: option for option, key in _CONFIG_KEYS.items()}
    options["generate.max_new_tokens"] = "max_new_tokens"
    keys = {key for key, _ in RunConfig.dotted_fields()}
    for word in words:
        key, equals, _ = word.partition("=")
        # A data set's folder may have such a name.
        if equals and key in keys and not os.path.lexists(word):
            remedy = f"give {flag(options[key])}" if key in options else "put it in the --config"
            return f"eval takes no section.key=value; for {key}, {remedy}"
    return None


def _check_held_out_is_meant(flags: Mapping[str, Any]) -> None:
    if "config" not in flags:
        raise UserError("--prompts: it is required, unless --config names a run.")
    for option in _READING_OPTIONS:
        if option in flags:
            raise UserError(
                f"{flag(option)} cannot change the run's held-out conversations, which are token "
                "ids already. Leave it out, or give --prompts."
            )


def _options_from_config(flags: dict[str, Any]) -> dict[str, Any]:
    config = load_config(flags["config"], [IGNORE_TRAIN])
    options = config.data.model_dump(include=set(EvalOptions.model_fields))
    options |= {
        "target": config.target.model,
        "trust_remote_code": config.target.trust_remote_code,
        "precision": config.target.precision,
        "drafter": str(config.folder.drafter),
        "prompts": config.data.eval,
        "seed": config.seed,
    }
    options |= config.mlflow.model_dump(include={"experiment"}, exclude_unset=True)
    # The config's revision and arguments are for its own target.
    if "target" not in flags:
        options["revision"] = config.target.revision
        options["image_args"] = config.target.image_args
    options |= config.generate.given_sampling
    if flags.get("mlflow") == "":
        options["mlflow"] = config.mlflow.tracking_uri or ""
    return {name: value for name, value in options.items() if value is not None}


def _describe(fault: ErrorDetails, config_keys: dict[str, str]) -> str:
    """Put one of pydantic's errors into words, under the flag or the key that the user gave."""
    if not fault["loc"]:
        return f"{describe_fault(fault)}."
    option = str(fault["loc"][0])
    if fault["type"] == "missing":
        return f"{flag(option)}: it is required, unless --config gives it."
    if fault["type"] == "extra_forbidden":
        return f"{flag(option)}: no such option."
    return f"{config_keys.get(option) or flag(option)}: {describe_fault(fault)}."


def flag(name: str) -> str:
    """The command-line flag of an option."""
    return f"--{name.replace('_', '-')}"
