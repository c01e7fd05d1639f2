"""The unit of work: conversations packed end to end into a fixed number of tokens."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Row:
    """Three arrays of ``data.row_tokens`` entries. Padding is one more conversation, with nothing supervised."""

    tokens: NDArray[np.int64]
    positions: NDArray[np.int64]
    """Counted from 0 in each conversation, so a 0 marks where one starts."""
    supervised: NDArray[np.bool_]
    """True on the tokens that the target wrote."""
