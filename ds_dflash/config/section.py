"""The base of every part of the run config, and the types that they share."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field


def _expand_home(name: str) -> str:
    return str(Path(name).expanduser()) if name.startswith("~/") else name


# A shell does not expand ~ in a YAML file, and not always after the = of an override.
Folder = Annotated[Path, AfterValidator(lambda path: Path(_expand_home(str(path))))]
NameOrFolder = Annotated[str, Field(min_length=1), AfterValidator(_expand_home)]


class Section(BaseModel):
    """Frozen and closed to unknown keys. A field's docstring is its entry in the config reference."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)
