"""The base of every part of the run config."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """Frozen and closed to unknown keys. A field's docstring is its entry in the config reference."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)
