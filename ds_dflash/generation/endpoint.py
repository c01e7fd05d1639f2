"""Answers from an OpenAI-compatible server."""

import json
import os
import queue
import threading
import time
from collections.abc import Collection
from typing import Any

import httpx2

from ds_dflash.config.generation import GenerateConfig
from ds_dflash.config.schema import RunConfig
from ds_dflash.data.conversations.conversation import MARKS, Message, with_text_arguments
from ds_dflash.data.conversations.replies import was_cut
from ds_dflash.data.conversations.turns import normalise_messages
from ds_dflash.data.files.records import RecordError
from ds_dflash.errors import UserError, explained
from ds_dflash.generation.backend import BY_THE_SERVER, Answer, Question, Refusal, ServerFailure
from ds_dflash.network import quoting_no_password
from ds_dflash.redaction import redact, texts_in
from ds_dflash.terminal import printable

_ABOUT_THIS_REQUEST = (400, 413, 422)
# The client has already retried these, and those from 500.
_TEMPORARY = (408, 409, 429)
# Values of finish_reason.
_BROKEN_OFF = ("abort", "error", "cancelled")
_PAUSE_S = 0.25


class EndpointBackend:
    """Sends each question to `/chat/completions`, `concurrency` at a time, asking it to stop at `stop_ids` too."""

    def __init__(self, config: RunConfig, concurrency: int, stop_ids: Collection[int] = ()) -> None:
        self._config, self._settings, self._stop_ids = config, config.generate, sorted(stop_ids)
        self._url = f"{self._settings.endpoint}/chat/completions"
        self._key = read_key(self._settings.api_key_env)
        self._client = _client(self._settings, self._key)
        self._secrets = [self._key, *texts_in(self._settings.extra_body)]
        self.neutral = {
            "repetition_penalty": 1.0,
            **({"min_p": 0.0} if self._settings.temperature else {}),
        }
        """Left out, vLLM and SGLang take these from the model's generation_config.json, as they do top_k."""
        self._permits = threading.Semaphore(concurrency)
        self._settled: queue.SimpleQueue[tuple[int, Answer | Refusal | Exception]] = (
            queue.SimpleQueue()
        )

    def probe(self, question: Question) -> bool:
        """Whether the server gives exact ids. Refusing a plain question means wrong settings, so it is fatal."""
        answer = self._ask(question)
        if isinstance(answer, Refusal) and any(name in answer.reason for name in self.neutral):
            # A server that does not know these fields has no defaults for them.
            self.neutral = {}
            answer = self._ask(question)
        if isinstance(answer, Refusal):
            raise ServerFailure(
                f"generate.endpoint: a trial request failed: {answer.reason}\nIf the server does not know a field,"
                " remove it, as in generate.extra_body='{return_token_ids: null}'. Finished conversations are kept: "
                "the same command resumes."
            )
        return "token_ids" in answer.message

    def submit(self, key: int, question: Question) -> None:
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
        for tries in range(self._settings.retries + 1):
            time.sleep(min(tries * _PAUSE_S, 10))
            if answer := self._request(question):
                return answer
        return Refusal(
            f"{BY_THE_SERVER} broke off its answer (generate.retries is {self._settings.retries})"
        )

    def _request(self, question: Question) -> Answer | Refusal | None:
        """None if the server gave up half way."""
        import openai

        try:
            payload = self._client.post(
                self._url, cast_to=bytes, content=json.dumps(self._body(question)).encode()
            )
            return self._parse(payload, question)
        except openai.APIConnectionError as error:
            problem = self._excerpt(str(error.__cause__ or error))
        except openai.APIStatusError as error:
            status = error.status_code
            problem = f"HTTP {status} {self._excerpt(error.response.text)}"
            if status in _ABOUT_THIS_REQUEST:
                return Refusal(f"{BY_THE_SERVER} answered {problem}")
            if status < 500 and status not in _TEMPORARY:
                keys = (
                    "api_key_env"
                    if status in (401, 403)
                    else "endpoint (often .../v1) and generate.served_model"
                )
                raise ServerFailure(
                    f"{self._url} answered {problem}\nCheck generate.{keys}."
                ) from None
        raise ServerFailure(
            f"generate.endpoint: {self._url} still fails (generate.retries is {self._settings.retries}): {problem}\n"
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
            "top_k": (self._settings.top_k or -1) if self._settings.temperature else None,
            **self.neutral,
            "seed": question.seed,
            "chat_template_kwargs": self._config.data.template_args | question.template_args
            or None,
            "stop_token_ids": self._stop_ids or None,
            "return_token_ids": True,
            **self._settings.extra_body,
        }
        return {name: value for name, value in body.items() if value is not None}

    def _parse(self, payload: bytes, question: Question) -> Answer | Refusal | None:
        try:
            reply = json.loads(payload)
            choice = reply["choices"][0]
            if (ending := choice.get("finish_reason")) in _BROKEN_OFF:
                return None
            if ending == "content_filter":
                return Refusal(f"{BY_THE_SERVER}'s content filter cut its answer")
            said = {
                **choice["message"],
                "role": "assistant",
                "content": choice["message"].get("content") or "",
            }
            tokens = int((reply.get("usage") or {}).get("completion_tokens") or 0)
        except (ValueError, LookupError, TypeError, AttributeError):
            sent = self._excerpt(payload.decode(errors="replace"))
            raise ServerFailure(
                f"generate.endpoint: {self._url} did not send a chat completion, but: {sent}"
            ) from None
        prompt_ids = reply.get("prompt_token_ids") or choice.get("prompt_token_ids")
        # Ids are exact only after the very prompt that training will put before them.
        ids = choice.get("token_ids") or choice.get(
            "response_token_ids"
        )  # vLLM's name, and SGLang's
        if ids and prompt_ids in (None, question.prompt_ids):
            said["token_ids"] = ids
        try:
            (message,) = normalise_messages([said])
        except RecordError as error:
            return Refusal(f"{BY_THE_SERVER}'s answer is of no use: {self._excerpt(str(error))}")
        return Answer(message, stopped=not was_cut(choice), tokens=tokens)

    def _excerpt(self, text: str) -> str:
        # Some servers quote the key, or the whole request, when they refuse it.
        return printable(" ".join(redact(text, self._secrets).split()), 300)


def read_key(variable: str | None) -> str:
    if variable is None:
        return ""
    key = os.environ.get(variable, "").strip()
    # The HTTP library's own complaint about a bad header would quote the key.
    if not (key and key.isascii() and key.isprintable()):
        raise UserError(
            "generate.api_key_env: the variable that it names must hold the key, as one line of ASCII."
        )
    return key


def _client(settings: GenerateConfig, key: str) -> Any:
    import openai  # Slow to import, and local generation does without it.

    headers = {"Content-Type": "application/json", "User-Agent": "ds-dflash"}
    if key:
        headers["Authorization"] = f"Bearer {key}"

    def replace_headers(request: httpx2.Request) -> None:
        """The library adds some from OPENAI_* variables, which are meant for another server."""
        request.headers = httpx2.Request(
            "POST", request.url, headers=headers, content=request.content
        ).headers

    with (
        explained("generate.endpoint: the proxy variables cannot be used", ImportError, ValueError),
        quoting_no_password(),
    ):
        http = httpx2.Client(
            # A redirect would carry the key to a host that the user did not name.
            follow_redirects=False,
            # The permits are the only limit. An idle connection may be closed just as it is used again.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            event_hooks={"request": [replace_headers]},
        )
    return openai.OpenAI(
        base_url=settings.endpoint,
        api_key="unused",  # It insists on one, and would else take OPENAI_API_KEY.
        max_retries=settings.retries,
        timeout=settings.timeout_s,
        http_client=http,
    )


def _for_the_server(message: Message) -> Message:
    return with_text_arguments(
        {name: value for name, value in message.items() if name not in MARKS and value != []}
    )
