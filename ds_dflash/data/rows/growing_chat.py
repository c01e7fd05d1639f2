"""Joining a chat's prompts and answers into segments."""

from collections.abc import Sequence
from dataclasses import dataclass

from ds_dflash.data.rows.chat_prompts import Prompt
from ds_dflash.data.rows.pieces import PieceEncoder


@dataclass
class Segment:
    """Tokens that attend to each other, and for each a byte that is 1 where it is supervised."""

    tokens: Sequence[int]
    supervised: bytes


class GrowingChat:
    """The segments of a chat as it grows. A turn costs what it adds, unless it has to start another segment."""

    def __init__(self, encoder: PieceEncoder) -> None:
        self._encoder = encoder
        self._closed: list[Segment] = []
        self._tokens: list[int] = []
        self._supervised = bytearray()
        self._open_end, self._settled = "", 0
        """The last prompt's last piece, and how many of the tokens stand before that."""
        self._rest: list[int] = []
        """The last prompt's tokens after those that were settled before it."""

    def measure(self, prompt: Prompt) -> int:
        """Tokenise the next prompt, and give its length."""
        if not prompt.continues:
            self._open_end, self._settled = "", 0
        text = self._open_end + prompt.new
        self._rest, self._open_end = self._encoder.encode(text), self._encoder.open_end(text)
        return self._settled + len(self._rest)

    def add(self, answer: str | list[int], given: str = "", replaces_prompt: bool = False) -> None:
        """Answer that prompt, which ends with the ``given`` start of the answer.

        It extends the last segment if it starts with exactly its tokens, else starts another. A ``given`` that
        replaces the prompt gets a segment to itself.
        """
        if replaces_prompt:
            self.add([])
            fed = self._encoder.encode(given)
            ids = self._answer_ids(given, answer) if isinstance(answer, str) else answer
            self._closed.append(Segment(fed + ids, bytes(len(fed)) + b"\1" * len(ids)))
            return
        end = self._encoder.encode(self._open_end)
        settled = self._settled + len(self._rest) - len(end)
        prefilled = self._encoder.encode(self._open_end + given)
        rest = self._rest[: len(self._rest) - len(end)] + prefilled
        shared = len(self._tokens) - self._settled
        if rest[:shared] != self._tokens[self._settled :]:
            self._closed = self.segments()
            self._tokens, self._supervised, shared = self._tokens[: self._settled], bytearray(), 0
        ids = (
            self._answer_ids(self._open_end + given, answer) if isinstance(answer, str) else answer
        )
        self._tokens += rest[shared:]
        self._settled = settled
        self._supervised += bytes(len(self._tokens) - len(self._supervised)) + b"\1" * len(ids)
        self._tokens += ids

    def segments(self) -> list[Segment]:
        return [*self._closed, Segment(self._tokens, bytes(self._supervised))]

    def _answer_ids(self, before: str, answer: str) -> list[int]:
        end = self._encoder.encode(before)
        # Alone, an answer would start a text, where SentencePiece puts a space that the model does not.
        together = self._encoder.encode(before + answer)
        if together[: len(end)] == end:
            return together[len(end) :]
        # A token spans the seam, but the model can only write after the prompt's last token.
        return self._encoder.encode(answer)
