"""Answers from an OpenAI-compatible server."""

import contextlib
import http.client
import json
import os
import queue
import random
import threading
import time
import urllib.error
import urllib.request
from typing import Any

from ds_dflash.config.schema import RunConfig
from ds_dflash.data.conversations.conversation import Message, RowError
from ds_dflash.data.conversations.messages import normalise_messages
from ds_dflash.errors import UserError
from ds_dflash.generation.backend import Answer, Question, Refusal
from ds_dflash.reporting.text import printable

_ABOUT_THIS_REQUEST = (400, 413, 422)
_TEMPORARY = (408, 429)
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 60.0


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would carry the key to a host that the user did not name."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


class EndpointBackend:
    """Sends each question to `/chat/completions`, `concurrency` at a time."""

    def __init__(self, config: RunConfig, concurrency: int) -> None:
        self._config, self._settings = config, config.generate
        self._url = f"{self._settings.endpoint}/chat/completions"
        self._key = _read_key(self._settings.api_key_env)
        self._opener = urllib.request.build_opener(_NoRedirects)
        self._permits = threading.Semaphore(concurrency)
        self._settled: queue.SimpleQueue[tuple[int, Answer | Refusal | Exception]] = queue.SimpleQueue()

    def probe(self, question: Question) -> bool:
        """Whether the server gives exact ids. Refusing a plain question means wrong settings, so it is fatal."""
        answer = self._ask(question)
        if isinstance(answer, Refusal):
            raise UserError(
                f"generate.endpoint: a trial request failed: {answer.reason}\nIf the server does not know a field,"
                " remove it, as in generate.extra_body='{return_token_ids: null}'."
            )
        return "token_ids" in answer.message

    def submit(self, key: int, question: Question) -> None:
        """Queue a question."""
        # Unlike a pool's threads, daemons do not hold up Ctrl-C until their responses arrive.
        threading.Thread(target=self._settle, args=(key, question), daemon=True).start()

    def collect(self) -> dict[int, Answer | Refusal]:
        """Wait up to a second for the next answer."""
        try:
            key, outcome = self._settled.get(timeout=1)
        except queue.Empty:
            return {}
        if isinstance(outcome, Exception):
            raise outcome
        return {key: outcome}

    def _settle(self, key: int, question: Question) -> None:
        with self._permits:
            try:
                self._settled.put((key, self._ask(question)))
            except Exception as error:
                self._settled.put((key, error))

    def _ask(self, question: Question) -> Answer | Refusal:
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        request = urllib.request.Request(self._url, json.dumps(self._body(question)).encode(), headers)
        for attempt in range(self._settings.retries + 1):
            pause = _FIRST_PAUSE_S * 2 ** min(attempt, 10) * random.uniform(0.5, 1.5)
            try:
                with self._opener.open(request, timeout=self._settings.timeout_s) as response:
                    return self._parse(response.read(), question)
            except urllib.error.HTTPError as error:
                with error:
                    problem = f"HTTP {error.code} {self._excerpt(_error_body(error))}"
                if error.code in _ABOUT_THIS_REQUEST:
                    return Refusal(f"the endpoint answered {problem}")
                if error.code < 500 and error.code not in _TEMPORARY:
                    keys = (
                        "api_key_env"
                        if error.code in (401, 403)
                        else "endpoint (often .../v1) and generate.served_model"
                    )
                    raise UserError(f"{self._url} answered {problem}\nCheck generate.{keys}.") from None
                with contextlib.suppress(ValueError):
                    pause = max(pause, int(error.headers.get("Retry-After", "")))
            except (OSError, http.client.HTTPException) as error:
                problem = self._excerpt(str(error).encode())
            if attempt < self._settings.retries:
                time.sleep(min(pause, _LONGEST_PAUSE_S))
        raise UserError(
            f"generate.endpoint: {self._url} still fails after {self._settings.retries} retries: {problem}\n"
            "Finished conversations are kept: once the server is up, run the same command again."
        )

    def _body(self, question: Question) -> dict[str, Any]:
        body = {
            "model": self._settings.served_model or self._config.target.model,
            "messages": [_for_the_server(message) for message in question.messages],
            "tools": question.tools or None,
            "max_tokens": question.max_new_tokens,
            "temperature": self._settings.temperature,
            "top_p": self._settings.top_p,
            # Left out, it would come from the server's copy of generation_config.json.
            "top_k": (self._settings.top_k or -1) if self._settings.temperature else None,
            "seed": question.seed,
            "chat_template_kwargs": dict(self._config.data.template_args) or None,
            "return_token_ids": True,
            **self._settings.extra_body,
        }
        return {name: value for name, value in body.items() if value is not None}

    def _parse(self, payload: bytes, question: Question) -> Answer | Refusal:
        try:
            reply = json.loads(payload)
            choice = reply["choices"][0]
            said = {**choice["message"], "role": "assistant", "content": choice["message"].get("content") or ""}
        except (ValueError, LookupError, TypeError, AttributeError):
            raise UserError(
                f"generate.endpoint: {self._url} did not send a chat completion, but: {self._excerpt(payload)}"
            ) from None
        prompt_ids = reply.get("prompt_token_ids") or choice.get("prompt_token_ids")
        # Ids are exact only after the very prompt that training will put before them.
        if choice.get("token_ids") and prompt_ids in (None, question.prompt_ids):
            said["token_ids"] = choice["token_ids"]
        try:
            (message,) = normalise_messages([said])
        except RowError as error:
            return Refusal(f"the endpoint's answer is of no use: {error}")
        return Answer(message, stopped=choice.get("finish_reason") != "length")

    def _excerpt(self, payload: bytes) -> str:
        text = payload.decode(errors="replace")
        # Some servers quote the key when they refuse it.
        return printable(" ".join((text.replace(self._key, "***") if self._key else text).split()), 300)


def _read_key(variable: str | None) -> str:
    if variable is None:
        return ""
    key = os.environ.get(variable, "").strip()
    # http.client's own complaint about a bad header would quote the key.
    if not (key and key.isascii() and key.isprintable()):
        raise UserError(
            "generate.api_key_env: the variable that it names must be set to the key, as one line of ASCII."
        )
    return key


def _error_body(error: urllib.error.HTTPError) -> bytes:
    try:
        return error.read()
    except (OSError, http.client.HTTPException):
        return b""


def _for_the_server(message: Message) -> Message:
    sent = {name: value for name, value in message.items() if name not in ("token_ids", "tool_calls")}
    for call in message.get("tool_calls", ()):
        # Templates take a call's arguments as an object, and the API as JSON text.
        function = {**call["function"], "arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
        sent.setdefault("tool_calls", []).append({**call, "function": function})
    return sent
