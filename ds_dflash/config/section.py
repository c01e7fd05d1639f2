"""The base of every part of the run config, and the types and marks that they share."""

from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from pydantic.fields import FieldInfo


def _expand_home(name: str) -> str:
    return str(Path(name).expanduser()) if name.startswith("~/") else name


# A shell does not expand ~ in a YAML file, and not always after the = of an override.
Folder = Annotated[Path, AfterValidator(lambda path: Path(_expand_home(str(path))))]
NameOrFolder = Annotated[str, Field(min_length=1), AfterValidator(_expand_home)]


class Resume(Enum):
    """Marks a key, or a whole section, that may change when a run resumes. One without a mark may not."""

    FREE = "yes"
    SAME_TARGET = "if the target's config and weights stay the same"
    SAME_ROWS = "if the prepared rows stay the same"
    SAME_STEPS = "if the number of steps stays the same, or rises under a `flat` rate"


DECIDES_RESPONSES = "decides responses"
"""Marks a key outside the ``generate`` section that may not change when ``ds-dflash generate`` resumes."""


class Section(BaseModel):
    """Frozen and closed to unknown keys. A field's docstring is its entry in the config reference."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    @classmethod
    def dotted_fields(cls) -> Iterator[tuple[str, FieldInfo]]:
        """Each key, and after a section's key those of its fields."""
        for name, field in cls.model_fields.items():
            yield name, field
            if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
                yield from ((f"{name}.{key}", inner) for key, inner in field.annotation.dotted_fields())
