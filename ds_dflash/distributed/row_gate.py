"""After SIGTERM, the drafter ranks agree on a row before which they all give up their work."""

import time

from ds_dflash.distributed.rank_state import RankState

FINISH_WITHIN_S = 5
"""After SIGTERM, a step or an evaluation has this long, so that the save fits a grace of 30 s."""


class RowGate:
    """Each of so many ``drafters`` asks it before the same rows. This one is number ``index``.

    A collective there would make every host wait for its GPU after every row. So the ranks talk
    through the store, and only once they have heard of a SIGTERM, which they do at different rows.
    """

    def __init__(self, state: RankState, index: int, drafters: int) -> None:
        self._state = state
        self._keys = [f"gate/asks from/{each}" for each in range(drafters)]
        self._own_key = self._keys[index]
        self._row = 0

    def is_closed(self) -> bool:
        """Whether time has run out. All ranks get the same answer, and none waits for another."""
        self._row += 1
        since = self._state.terminated_at
        if since is None:
            return False
        store = self._state.world.store
        # This sets the key only if it is still empty, and returns whatever it then holds.
        store.compare_set(self._own_key, "", str(self._row))
        # A rank that passed this row without asking would wait for the others in a collective.
        all_ask = store.check(self._keys) and all(
            int(first) <= self._row for first in store.multi_get(self._keys)
        )
        is_late = time.monotonic() - since >= FINISH_WITHIN_S
        vote = "closed" if all_ask and is_late else "open"
        return store.compare_set(f"gate/{self._row}", "", vote) == b"closed"
