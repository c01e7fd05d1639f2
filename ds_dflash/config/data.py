"""The ``data`` section of the run config."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt, field_validator

from ds_dflash.config.section import Section

Column = Literal[
    "messages", "tools", "system", "prompt", "input", "response", "reasoning", "text", "input_ids", "loss_mask"
]
# These are parameters of apply_chat_template, so they would change how it works and never reach the template.
_RESERVED_ARGS = {
    *("conversation", "conversations", "messages", "tools", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "tokenize", "padding", "truncation", "max_length", "return_tensors", "return_dict"),
    *("return_assistant_tokens_mask", "tokenizer_kwargs", "sanitize_control_tokens"),
}


class Source(Section):
    """One of several sources of training data."""

    path: str = Field(min_length=1)
    """File, folder, glob or Hub data set."""
    weight: float = Field(default=1.0, gt=0, le=1000)
    """Times that each conversation occurs in an epoch: 2 repeats the source, 0.25 keeps a quarter of it."""
    columns: dict[Column, str] | None = None
    """Replaces `data.columns` for this source."""


class DataConfig(Section):
    """What to train on, and the static shapes that it is packed into."""

    train: str | tuple[Source, ...]
    """File, folder, glob or Hub data set (`owner/name`, `owner/name:split` or `owner/name:subset:split`).
    Or a list of them, each alone or as `{path: ..., weight: ..., columns: ...}`."""
    eval: str | None = None
    """Held-out data. Without it, a small share of `train` is held out."""
    row_tokens: PositiveInt = 4096
    """Tokens in a packed row. Longer conversations are cut."""
    anchors_per_row: PositiveInt = 512
    """Blocks trained on each row."""
    eval_share: float = Field(default=0.02, ge=0, le=0.5)
    """Share of the tokens of `train` that is held out when there is no `eval`. 0 holds out nothing."""
    max_eval_rows: PositiveInt = 32
    """Most packed rows of held-out data, so that evaluation stays cheap."""
    split_seed: NonNegativeInt = 0
    """Decides which conversations are held out, which a weight keeps, and which share a row."""
    columns: dict[Column, str] = Field(default={})
    """Your names for columns that are not recognised, such as `{prompt: ask, response: reply.text}`."""
    max_bad_share: float = Field(default=0.1, ge=0, le=1)
    """A source with a larger share of bad rows, and more than ten of them, is an error. 0 allows none."""
    chat_template: str | None = None
    """A Jinja file, or the template itself, if the server will use another than the tokenizer's."""
    template_args: dict[str, JsonValue] = Field(default={})
    """Variables that the server will give the chat template, such as `{enable_thinking: false}`."""
    cache_dir: Path | None = None
    """Where packed rows are kept. Default: `DS_DFLASH_CACHE`, else `~/.cache/ds_dflash`."""

    @field_validator("train", mode="before")
    @classmethod
    def _list_sources(cls, value: Any) -> Any:
        if isinstance(value, dict):
            value = [value]
        if isinstance(value, str | list | tuple) and not value:
            raise ValueError("is empty; name a file, folder, glob or Hub data set")
        if not isinstance(value, list | tuple):
            return value
        for item in value:
            if isinstance(item, dict) and ("path" not in item or item.keys() - Source.model_fields.keys()):
                raise ValueError(f"a source has a path, and may have a weight and columns; this one has {list(item)}")
        return [{"path": item} if isinstance(item, str) else item for item in value]

    @field_validator("template_args")
    @classmethod
    def _only_variables(cls, value: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if reserved := sorted(_RESERVED_ARGS & value.keys()):
            raise ValueError(f"'{reserved[0]}' is set by the trainer; remove it")
        return value

    @property
    def sources(self) -> tuple[Source, ...]:
        """``train`` as a list, however it was written."""
        return (Source(path=self.train),) if isinstance(self.train, str) else self.train
