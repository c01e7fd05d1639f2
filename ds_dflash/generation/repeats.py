"""Keeps the repeats of a response that loops out of the data."""

from dataclasses import replace
from typing import Any

from ds_dflash.data.template.chat_template import encode
from ds_dflash.decoding.loops import MIN_REPEATED_TOKENS, first_loop, loop_at
from ds_dflash.generation.backend import Response, ResponseParser

# The texts of a message, in the order in which they are written.
_TEXT_KEYS = ("reasoning_content", "content")


class LoopCutter:
    """Cuts a response that loops where the repeats begin."""

    def __init__(self, tokenizer: Any, parser: ResponseParser) -> None:
        self._tokenizer = tokenizer
        self._parser = parser
        self._is_number: dict[int, bool] = {}

    def has_loop(self, response: Response) -> bool:
        """Whether a response that is still being written is certain to be cut."""
        message = response.message
        if "token_ids" in message:
            return first_loop(message["token_ids"]) is not None
        # The next piece of text may join the last token.
        return any(first_loop(self._encode(message.get(key))[:-1]) for key in _TEXT_KEYS)

    def cut(self, response: Response, prompt_ids: list[int]) -> Response:
        """Return the response as it is, or without its repeats and marked as ``looped``."""
        ids = response.message.get("token_ids")
        if not ids:
            return self._cut_text(response)
        end = self._start_of_repeats(ids, response.stopped)
        if end is None:
            return response
        kept = self._parser.parse(ids[:end], prompt_ids, ())
        return replace(kept, looped=True, repeated_tokens=len(ids) - end)

    def _cut_text(self, response: Response) -> Response:
        """Cut a response from a server that gives no ids, by the tokens of its text."""
        message = {"role": "assistant", "content": ""}
        for key in _TEXT_KEYS:
            text = response.message.get(key)
            if not text:
                continue
            ids = self._encode(text)
            # Reasoning that an answer follows has come to its end.
            has_answer = key != "content" and bool(response.message["content"])
            end = self._start_of_repeats(ids, response.stopped or has_answer)
            if end is not None:
                # The cut may lie within a character of several tokens.
                message[key] = self._parser.decode(ids[:end]).rstrip("\N{REPLACEMENT CHARACTER}")
                tokens = response.completion_tokens
                return Response(message, stopped=False, completion_tokens=tokens, looped=True)
            message[key] = text
        return response

    def _start_of_repeats(self, ids: list[int], has_ended: bool) -> int | None:
        loop = first_loop(ids)
        if loop:
            return loop.first_end
        if has_ended or len(ids) < MIN_REPEATED_TOKENS:
            return None
        # A passage that comes again with other numbers may be a table's row. But if it goes on
        # until a limit ends the response, the target is counting without end.
        places = [place for place, token in enumerate(ids) if not self._is_a_number(token)]
        loop = loop_at([ids[place] for place in places], len(places))
        return places[loop.first_end - 1] + 1 if loop else None

    def _is_a_number(self, token: int) -> bool:
        if token not in self._is_number:
            self._is_number[token] = self._parser.decode([token]).strip().isdigit()
        return self._is_number[token]

    def _encode(self, text: str | None) -> list[int]:
        return encode(self._tokenizer, [text or ""])[0]
