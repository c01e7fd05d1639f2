"""The base class of every part of the run config, and the types and marks that they share.

A *mark* is a value in a field's ``Annotated[...]`` that other code looks for.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

from ds_dflash.config.places import expand_home, is_url, not_a_url, path_or_url


def _folder_or_url(given: Path | str) -> Path | str:
    name = path_or_url(str(given))
    return name if is_url(name) else Path(expand_home(name))


NoUrl = AfterValidator(not_a_url)
MayBeUrl = AfterValidator(path_or_url)
# A shell does not expand ~ in a YAML file, and not always after the = of an override.
Folder = Annotated[Path, NoUrl, AfterValidator(lambda path: Path(expand_home(str(path))))]
FolderOrUrl = Annotated[Path | str, AfterValidator(_folder_or_url)]
"""A URL stays text, as a ``Path`` would lose one of its slashes."""
NameOrFolder = Annotated[str, Field(min_length=1), MayBeUrl, AfterValidator(expand_home)]
SourceName = Annotated[str, Field(min_length=1), MayBeUrl]

# Each limit is far above any use, and below where a library overflows or a check takes long.
Steps = Annotated[int, Field(gt=0, lt=2**63)]
Tokens = Annotated[int, Field(gt=0, lt=2**31)]
Size = Annotated[int, Field(gt=0, le=2**20)]
SMALL_LIMIT = 1024
SmallSize = Annotated[int, Field(gt=0, le=SMALL_LIMIT)]
Seconds = Annotated[float, Field(gt=0, le=10**9)]
Weight = Annotated[float, Field(ge=0, le=10**6)]
"""A factor, such as that of a loss term."""
Seed = Annotated[int, Field(ge=0, lt=2**64)]


class Resume(Enum):
    """Marks a key or a section that may change when a run resumes. One with no mark may not.

    The values are the text of the last column in docs/config.md.
    """

    FREE = "yes"
    SAME_TARGET = "if the target's config and weights stay the same"
    SAME_ROWS = "if the prepared rows stay the same"
    SAME_STEPS = "if the number of steps stays the same, or rises under a `flat` rate"


@dataclass(frozen=True)
class Tuned:
    """Marks a key that the tuned recipe fills in. The field's own default is then the paper's."""

    value: Any = None
    """The tuned recipe's value. None where that depends on the data, the drafter or other keys."""


DECIDES_RESPONSES = "decides responses"
"""Marks a key outside ``generate`` that may not change when ``ds-dflash generate`` resumes."""


class Section(BaseModel):
    """A group of config keys, which is frozen and refuses unknown ones.

    A field's docstring is its entry in docs/config.md.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _yes_is_no_number(cls, value: Any, info: ValidationInfo) -> Any:
        """YAML reads yes and on as true, which would pass for 1."""
        field = cls.model_fields.get(info.field_name or "")
        if value is True and field and bool not in (field.annotation, *get_args(field.annotation)):
            raise ValueError("is no switch, so it cannot be true, yes or on")
        return value

    @classmethod
    def dotted_fields(cls) -> Iterator[tuple[str, FieldInfo]]:
        """Yield each key with its field: a section such as ``train``, then ``train.lr`` and so
        on."""
        for name, field in cls.model_fields.items():
            yield name, field
            if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
                yield from (
                    (f"{name}.{key}", inner) for key, inner in field.annotation.dotted_fields()
                )

    @classmethod
    def value_keys(cls) -> list[str]:
        """The dotted keys that hold a value, and not a whole section."""
        keys = [key for key, _ in cls.dotted_fields()]
        sections = {key.rpartition(".")[0] for key in keys}
        return [key for key in keys if key not in sections]
