"""Which tries become prompts, and when a method has failed.

Tries are judged in the order of their numbers, so the result does not depend on which rank made
them, or when.
"""

import math
from collections import Counter, deque
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ds_dflash.data.real_prompts import turn_hash
from ds_dflash.errors import UserError
from ds_dflash.generation.synthetic.faults import Fault
from ds_dflash.generation.synthetic.methods import Method, Try
from ds_dflash.terminal import printable

_FIRST_VERDICT = 64
"""A method is not given up before this many tries."""
_RECENT_TRIES = 256
"""It is judged by its last so many, since duplicates get commoner with time."""
_MIN_NEW_SHARE = 0.1
_MAX_MALFORMED_SHARE = {Method.CONTINUING: 0.5, Method.ASKING: 0.8}
"""Where more tries have a fault other than being a duplicate, the rest cannot be trusted either."""
_ASSUMED_NEW_SHARE = 0.9
_ASSUMED_TRIES = 16
"""That assumption weighs as much as this many tries, so that the first few do not mislead."""


class TryId(NamedTuple):
    method: Method
    number: int


class Selection:
    """Collects ``wanted`` distinct prompts, with each of the ``methods`` until that fails.

    ``real_turns`` are the hashes of the turns that no prompt may have.
    """

    def __init__(self, wanted: int, methods: Sequence[Method], real_turns: Collection[int]) -> None:
        self.wanted = wanted
        self.prompts: dict[TryId, list[str]] = {}
        self.next = TryId(methods[0], 0)
        """The first try that has not been judged."""
        self.faults = Counter[Fault]()
        self.notes: list[str] = []
        """Why each method that has failed was given up."""
        self.judged = 0
        self._later_methods = list(methods[1:])
        self._real_turns = real_turns
        self._first_turns: set[int] = set()
        self._recent = deque[Fault | None](maxlen=_RECENT_TRIES)
        self._samples: dict[Fault, str] = {}

    @property
    def is_complete(self) -> bool:
        # A few good tries among many bad ones are no result yet, however few are wanted.
        return len(self.prompts) >= self.wanted and not self._is_malformed()

    @property
    def horizon(self) -> int:
        """The number up to which this method's tries will probably be needed."""
        missing = max(self.wanted - len(self.prompts), 1)
        new = self._recent.count(None) + _ASSUMED_NEW_SHARE * _ASSUMED_TRIES
        share = new / (len(self._recent) + _ASSUMED_TRIES)
        # With this margin, a last round of a few tries is seldom needed.
        return self.next.number + math.ceil((missing + math.sqrt(missing)) / share)

    def advance(self, tries: Mapping[TryId, Try]) -> None:
        """Judge the ``tries`` up to the first that is missing. Raises if all methods fail."""
        while not self.is_complete and self.next in tries:
            self._judge(tries[self.next])
            self.next = TryId(self.next.method, self.next.number + 1)
            if len(self._recent) < _FIRST_VERDICT or self.is_complete:
                continue
            if self._is_malformed() or self._recent.count(None) < _MIN_NEW_SHARE * len(
                self._recent
            ):
                self._give_up_method()

    def _judge(self, made: Try) -> None:
        fault = made.fault
        first_turn = turn_hash(made.turns[0])
        if not fault and (first_turn in self._first_turns or first_turn in self._real_turns):
            fault = Fault.DUPLICATE
        self.judged += 1
        self._recent.append(fault)
        if fault:
            self.faults[fault] += 1
            self._samples[fault] = made.turns[0]
        elif len(self.prompts) < self.wanted:
            self._first_turns.add(first_turn)
            self.prompts[self.next] = self._before_a_real_turn(made.turns)

    def _before_a_real_turn(self, turns: list[str]) -> list[str]:
        real = (index for index, turn in enumerate(turns) if turn_hash(turn) in self._real_turns)
        return turns[: next(real, None)]

    def _is_malformed(self) -> bool:
        malformed = len(self._recent) - self._recent.count(None)
        malformed -= self._recent.count(Fault.DUPLICATE)
        return malformed > _MAX_MALFORMED_SHARE[self.next.method] * len(self._recent)

    def _give_up_method(self) -> None:
        method = self.next.method
        if self._is_malformed() and self.next.number <= _RECENT_TRIES:
            # It never worked, so its few prompts are more likely faults that went unnoticed.
            self.prompts = {
                key: turns for key, turns in self.prompts.items() if key.method != method
            }
            self._first_turns = {turn_hash(turns[0]) for turns in self.prompts.values()}
        faults = Counter(filter(None, self._recent))
        commonest = faults.most_common(1)[0][0]
        doing = "Continuing a user's turn" if method is Method.CONTINUING else "Asking for prompts"
        note = f"{doing} fails. Of the last {len(self._recent)} tries: {describe_faults(faults)}."
        if self._samples[commonest]:
            note += f" For example: {printable(self._samples[commonest])}"
        self.notes.append(note)
        if not self._later_methods:
            raise self._failure()
        self.next = TryId(self._later_methods.pop(0), 0)
        self._recent.clear()

    def _failure(self) -> UserError:
        count = len(self.prompts)
        heading = (
            f"data.synthetic_prompts: the target wrote {count:,} usable prompts of the "
            f"{self.wanted:,}, and what it writes is degenerate."
        )
        remedy = (
            "Check that target.model is a chat model, and its chat template; or remove the key."
        )
        if count:
            remedy = f"Set it to {count}, which keeps those, or give more varied data.prompts."
        return UserError("\n  ".join([heading, *self.notes, remedy]))


def describe_faults(faults: Counter[Fault]) -> str:
    return ", ".join(f"{count:,} {fault}" for fault, count in faults.most_common())
