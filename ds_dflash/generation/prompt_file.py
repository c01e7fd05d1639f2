"""The prompts of one job. They are read again while they are answered, and must by then still be the same."""

import json
from array import array
from collections.abc import Iterator
from itertools import zip_longest

import xxhash

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.conversation import BadRow, Conversation
from ds_dflash.data.conversations.read import read_conversations
from ds_dflash.errors import UserError

_PLAIN_TEXT = 'it is plain text; put the prompts in a .jsonl file, with rows such as {"prompt": "..."}.'


class PromptFile:
    """Making one counts and hashes the rows, and finds out before the target loads whether any is of use."""

    def __init__(self, source: str, data: DataConfig) -> None:
        self._source, self._data, self._hashes = source, data, array("Q")
        digest, usable, example = xxhash.xxh64(), False, None
        for row in read_conversations(source, data):
            digest.update(content := _content(row))
            self._hashes.append(xxhash.xxh64_intdigest(content))
            if isinstance(row, BadRow):
                example = example or f"{row.location}: {row.reason}"
                continue
            if row.text is not None:
                example = example or f"{row.location}: {_PLAIN_TEXT}"
            usable = usable or any(message["role"] == "user" for message in row.messages)
        if not usable:
            raise UserError(f"--prompts: no row of {source} has a user turn to answer. {example or ''}".strip())
        self.total, self.digest = len(self._hashes), digest.hexdigest()

    def rows(self) -> Iterator[tuple[int, Conversation | BadRow]]:
        """Each with its number."""
        for index, (row, expected) in enumerate(
            zip_longest(read_conversations(self._source, self._data), self._hashes)
        ):
            if row is None or xxhash.xxh64_intdigest(_content(row)) != expected:
                raise UserError(
                    f"--prompts: {self._source} changed while it was being answered, at row {index + 1:,}. Finished "
                    "conversations are kept: put it back, and run the same command again."
                )
            yield index, row

    def require_unchanged(self) -> None:
        for _ in self.rows():
            pass


def _content(row: Conversation | BadRow) -> bytes:
    """Stored journals hold a hash of it, so it must stay the same for the same row."""
    return b"bad" if isinstance(row, BadRow) else json.dumps([row.messages, row.tools], default=str).encode()
