"""The ``data`` section of the run config."""

from pydantic import PositiveInt

from ds_dflash.config.section import Section


class DataConfig(Section):
    """What to train on, and the static shapes that it is packed into."""

    train: str
    """File, folder, glob or Hub data set."""
    eval: str | None = None
    """Held-out data. Without it, a small share of `train` is held out."""
    row_tokens: PositiveInt = 4096
    """Tokens in a packed row. Longer conversations are cut."""
    anchors_per_row: PositiveInt = 512
    """Blocks trained on each row."""
