"""The marks that a chat template puts around texts, and the stand-ins for those texts with which they are found."""

import re
from os.path import commonprefix
from typing import Any

from ds_dflash.data.conversations.conversation import Message

TEXT = "ProbeAnswer7f3a"
REASONING = "ProbeReason7f3a"
INPUT = "ProbeInput7f3a"
"""For what a user or a tool says."""
QUESTION: Message = {"role": "user", "content": "Hello"}
ANSWER: Message = {"role": "assistant", "content": TEXT}
TAG = r"<[^<>\s]{1,48}>|\[/?[A-Z_]{3,48}\]"
"""What looks like a mark, although the vocabulary may spell it with several tokens."""
_LONGEST_MARK = 64


def probe_call(number: int = 0) -> dict[str, Any]:
    function = {"name": f"probe_{number}_tool", "arguments": {"value": f"Probe{number}Value"}}
    return {"id": f"call{number:05}", "type": "function", "function": function}


def stand_in(text: str, name: str) -> str:
    """The name, inside the white space that is around the text, so that a template trims it as it would the text."""
    core = text.strip()
    return text.replace(core, name, 1) if core else text


class Marks:
    def __init__(self, tokenizer: Any) -> None:
        controls = sorted(
            (token for token in tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True
        )
        self.control = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        """Finds the tokens that were added to the vocabulary."""
        # Some vocabularies have thousands of tags, which one pattern finds sooner than their list.
        others = [re.escape(token) for token in controls if not re.fullmatch(TAG, token)]
        self.any = re.compile("|".join([*others, TAG]))
        # A stand-in is a word of its own even where a template joins it to another.
        stand_ins = f"{TEXT}|{REASONING}"
        self._unit = re.compile(rf"{self.any.pattern}|{stand_ins}|(?:(?!{stand_ins})\w)+")

    def shared_length(self, first: str, second: str) -> int:
        """Of the start that two texts have in common. It ends inside no mark and no word."""
        length = len(commonprefix([first, second]))  # noqa: RUF071 - these are texts, not paths
        for text in (first, second):
            for unit in self._unit.finditer(
                text, max(0, length - _LONGEST_MARK), length + _LONGEST_MARK
            ):
                if unit.start() < length < unit.end():
                    length = unit.start()
        return length
