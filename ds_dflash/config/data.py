"""The ``data`` section of the run config."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, field_validator

from ds_dflash.config.places import default_cache, not_a_url, path_or_url
from ds_dflash.config.section import (
    DECIDES_RESPONSES,
    Folder,
    MayBeUrl,
    NoUrl,
    Resume,
    Section,
    Seed,
    Size,
    SourceName,
    Steps,
    Tuned,
)
from ds_dflash.errors import UserError
from ds_dflash.redaction import is_template_text

Column = Literal[
    "messages",
    "tools",
    "system",
    "prompt",
    "input",
    "response",
    "reasoning",
    "text",
    "input_ids",
    "loss_mask",
    "category",
    "template_args",
    "images",
]
"""What a record's column can stand for. ``data.columns`` maps these to the user's own names."""
SYNTHETIC_PROMPTS = "data.synthetic_prompts"
"""The key under which ``RunConfig.prompt_files`` lists the prompts that the target writes."""
# These are parameters of transformers' apply_chat_template. In data.template_args they would change
# how it works, and never reach the template.
RESERVED_ARGS = {
    "conversation",
    "conversations",
    "messages",
    "tools",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
    "tokenize",
    "padding",
    "truncation",
    "max_length",
    "return_tensors",
    "return_dict",
    "return_assistant_tokens_mask",
    "tokenizer_kwargs",
    "sanitize_control_tokens",
}


def _only_variables(value: dict[str, JsonValue]) -> dict[str, JsonValue]:
    reserved = sorted(RESERVED_ARGS & value.keys())
    if reserved:
        raise ValueError(f"'{reserved[0]}' is set by the trainer; remove it")
    for key, given in value.items():
        if given is None and not key.isidentifier():
            raise ValueError(
                f"{key!r:.60} is one key with no value; "
                "write 'name: value', with a space after the colon"
            )
        if given is None:
            raise ValueError(f"{key!r:.60} has no value; give it one, or remove it")
    return value


TemplateArgs = Annotated[dict[str, JsonValue], AfterValidator(_only_variables)]


def _text_or_local_file(template: str) -> str:
    return template if is_template_text(template) else not_a_url(template)


ChatTemplate = Annotated[str, AfterValidator(_text_or_local_file)]


def _text_encoding(name: str) -> str:
    try:
        b"text".decode(name, "surrogateescape")
    except (LookupError, ValueError):
        raise ValueError(
            f"{name!r:.60} is no known encoding; name one such as cp1252, gb18030 or shift_jis"
        ) from None
    return name


Encoding = Annotated[str, AfterValidator(_text_encoding)]
Folders = Annotated[
    tuple[Folder, ...],
    BeforeValidator(lambda given: [given] if isinstance(given, str | Path) else given),
]
"""One folder or a list of them."""


class Source(Section):
    """One of several sources of training data."""

    path: SourceName
    """File, folder or glob, which may be a URL, or a Hub data set."""
    weight: float = Field(default=1.0, gt=0, le=1000)
    """Times that each conversation occurs in an epoch: 2 repeats the source, 0.25 keeps a quarter
    of it."""
    columns: dict[Column, str | None] | None = None
    """Replaces `data.columns` for this source."""


class DataConfig(Section):
    """What to train on, and how it is packed."""

    prompts: Annotated[SourceName | None, Resume.SAME_ROWS] = None
    """Prompts for the target to answer, named like one source of `train`. The launch writes
    `responses.jsonl` in `output_dir`, and trains on that, beside any `train`."""
    synthetic_prompts: Annotated[int | None, Resume.SAME_ROWS] = Field(default=None, ge=0, le=10**7)
    """How many more prompts [the target writes](prompts.md), into `prompts.jsonl` in `output_dir`.
    They are like those of `prompts` and `train`, or without those a broad mix. They are answered
    and trained on too. 0 means none."""
    train: Annotated[str | tuple[Source, ...] | None, Resume.SAME_ROWS] = None
    """Conversations that have their responses: a file, folder or glob, which may be a
    [URL](object-stores.md), or a Hub data set (`owner/name`, `owner/name:split` or
    `owner/name:subset:split`). Or a list of them, each alone or as `{path: ..., weight: ...,
    columns: ...}`."""
    eval: Annotated[Annotated[str, MayBeUrl] | None, Resume.SAME_ROWS] = None
    """Conversations to evaluate on, named like one source of `train`. With `prompts`, or without
    `train`, the target answers these too. Default: a share of the training data is held out."""
    row_tokens: Size = 4096
    """Conversations are packed end to end into rows of this many tokens. A longer one takes
    [several rows](data.md#long-conversations)."""
    context_tokens: Annotated[int | None, Resume.SAME_ROWS] = Field(default=None, ge=2, lt=2**31)
    """The longest conversation; what lies beyond is cut, with a warning. Default: the target's own
    limit, or `row_tokens` if you leave a drafter layer without a window."""
    anchors_per_row: Annotated[Size, Tuned()] = 512
    """Random response tokens in a row from which a draft is trained. The drafter's time and memory
    grow with it."""
    eval_share: Annotated[float, Resume.SAME_ROWS] = Field(default=0.02, ge=0, le=0.5)
    """Share of the training tokens that is held out when there is no `eval`. 0 holds out
    nothing."""
    max_eval_rows: Annotated[Steps, Resume.SAME_ROWS] = 32
    """Held-out data is limited to this many rows, so that evaluation stays cheap."""
    split_seed: Annotated[Seed, Resume.SAME_ROWS] = 0
    """Decides which conversations are held out, which a source's weight keeps, and which share a
    row."""
    columns: Annotated[dict[Column, str | None], Resume.SAME_ROWS] = Field(default={})
    """Your names for columns, such as `{prompt: ask, response: reply.text}`. With `null` as
    the name, no column is read for that purpose."""
    system: Annotated[str | None, Resume.SAME_ROWS] = Field(default=None, min_length=1)
    """A system prompt for every chat that has none of its own."""
    encoding: Annotated[Encoding | None, Resume.SAME_ROWS] = None
    """The encoding of the text files that are not Unicode, such as `cp1252`."""
    image_folders: Annotated[Folders, Resume.SAME_ROWS] = ()
    """Further folders in which records may name [image files](records.md#image-files), beside the
    data's own. Relative names are looked up there too."""
    fetch_images: Annotated[bool, Resume.SAME_ROWS] = False
    """Download the [images that records name by an http(s) URL](records.md#image-urls). Otherwise
    those records are bad."""
    max_bad_share: Annotated[float, Resume.SAME_ROWS] = Field(default=0.1, ge=0, le=1)
    """Unusable records are skipped. It is an error if they are more than this share of a source,
    and more than ten. 0 allows none."""
    chat_template: Annotated[ChatTemplate | None, Resume.SAME_ROWS, DECIDES_RESPONSES] = None
    """A Jinja file or its text, if you will serve with another chat template than the
    tokenizer's."""
    template_args: Annotated[TemplateArgs, Resume.SAME_ROWS, DECIDES_RESPONSES] = Field(default={})
    """Variables that the server will give the chat template, such as `{enable_thinking: false}`."""
    cache_dir: Annotated[Annotated[Path, NoUrl] | None, Resume.FREE] = None
    """Where packed rows and the hashes of targets are kept. Default: `DS_DFLASH_CACHE`, else
    `~/.cache/ds_dflash`."""

    @field_validator("synthetic_prompts")
    @classmethod
    def _zero_is_none(cls, count: int | None) -> int | None:
        return count or None

    @field_validator("train", mode="before")
    @classmethod
    def _list_sources(cls, value: Any) -> Any:
        if isinstance(value, dict):
            value = [value]
        if isinstance(value, str | list | tuple) and not value:
            raise ValueError("is empty; name a file, folder, glob or Hub data set")
        if isinstance(value, str):
            return path_or_url(value)
        if not isinstance(value, list | tuple):
            return value
        for item in value:
            if isinstance(item, dict) and (
                "path" not in item or item.keys() - Source.model_fields.keys()
            ):
                raise ValueError(
                    f"a source has a path, and may have a weight and columns; "
                    f"this one has {list(item)}"
                )
        return [{"path": item} if isinstance(item, str) else item for item in value]

    @property
    def has_real_data(self) -> bool:
        """Whether the user has given prompts or conversations to train on."""
        return self.train is not None or self.prompts is not None

    @property
    def is_given(self) -> bool:
        return self.has_real_data or self.synthetic_prompts is not None

    def require(self) -> None:
        """Raise ``UserError`` if no data is named. Only commands that read the data call this."""
        if not self.is_given:
            raise UserError(
                "data.train: required, unless data.prompts names prompts for the target to answer; "
                "set one of them, or data.synthetic_prompts to have it write its own"
            )

    @property
    def segment_tokens(self) -> int:
        """Where a segment is cut. Without ``context_tokens``, which a run fills in, at one row."""
        return self.context_tokens or self.row_tokens

    @property
    def cache_root(self) -> Path:
        """``cache_dir``, or its default."""
        return self.cache_dir.expanduser() if self.cache_dir else default_cache()

    @property
    def sources(self) -> tuple[Source, ...]:
        """``train`` as a list, however it was written."""
        return (Source(path=self.train),) if isinstance(self.train, str) else self.train or ()

    @property
    def sources_with_columns(self) -> list[Source]:
        """``sources``, each with the columns that hold for it."""
        return [
            source.model_copy(update={"columns": self.columns_of(source)})
            for source in self.sources
        ]

    def columns_of(self, source: Source) -> dict[Column, str | None]:
        return self.columns if source.columns is None else source.columns
