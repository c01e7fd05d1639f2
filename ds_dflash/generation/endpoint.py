"""The backend that sends requests to an OpenAI-compatible server."""

import json
import os
import queue
import re
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

import httpx2

from ds_dflash.config.generation import GenerateConfig
from ds_dflash.data.conversations.conversation import (
    MARKS,
    Message,
    with_parts_as_content,
    with_text_arguments,
)
from ds_dflash.data.conversations.replies import was_cut
from ds_dflash.data.conversations.turns import normalise_messages
from ds_dflash.data.files.records import RecordError
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.decoding.served import as_request
from ds_dflash.errors import UserError, explained, hiding_url_passwords
from ds_dflash.generation.backend import Refusal, Request, Response, ServerFailure
from ds_dflash.generation.streaming import Reply, read_stream
from ds_dflash.redaction import redact, texts_in
from ds_dflash.terminal import printable

_BAD_REQUEST_STATUSES = (400, 413, 422)
"""With these a server refuses one request, and may well answer the next."""
_TEMPORARY_STATUSES = (408, 409, 429)
"""The OpenAI client retries these by itself, as it does every status from 500 up."""
_ABORTED_FINISH_REASONS = ("abort", "error", "cancelled")
"""The values of a completion's ``finish_reason`` which say that the server broke it off."""
_TOO_LONG = re.compile("context length|max_model_len|tokens['`]? (is too large|must be <)")
"""What servers say when a prompt and its limit exceed their context. They have no code for it."""
IMAGE_ARGS_FIELD = "mm_processor_kwargs"
"""Newer releases of vLLM refuse it by name, unless started with --trust-request-mm-kwargs."""
SAME_SIZES = (
    "Give it target.image_args when you start it: in vLLM as --mm-processor-kwargs, and in SGLang "
    'under "image" in --mm-process-config.'
)
_IMAGE_DATA = re.compile(r"data:image\S*?;base64,[\w+/=.\\]*")
_MODELS_TIMEOUT_S = 30
_RETRY_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 10


class EndpointBackend:
    """Sends each request to ``/chat/completions``, ``concurrency`` at a time.

    ``extra_stop_ids`` are tokens that end a turn although the server does not know them as EOS.
    With ``has_loop``, responses are streamed if the server allows, and one for which it holds is
    broken off, which makes the server stop writing it.
    """

    def __init__(
        self,
        settings: GenerateConfig,
        sampling: Sampling,
        model: str,
        concurrency: int,
        extra_stop_ids: Collection[int],
        has_loop: Callable[[Response], bool] | None = None,
        image_args: Mapping[str, Any] | None = None,
    ) -> None:
        self._image_args = image_args
        self._sends_image_args = True
        self._settings = settings
        self._sampling = sampling
        self._model = settings.served_model or model
        self._stop_ids = sorted(extra_stop_ids)
        self._url = f"{settings.endpoint}/chat/completions"
        key = read_key(settings.api_key_env)
        self._client = _client(settings, key)
        self._secrets = [key, *texts_in(settings.extra_body)]
        self.neutral_fields = {"repetition_penalty": 1.0}
        """Sampling fields at values that turn them off. Left out, vLLM and SGLang would take them
        from the model's generation_config.json, as they do top_k."""
        if sampling.temperature:
            self.neutral_fields["min_p"] = 0.0
        self._has_loop = has_loop
        self.streams = has_loop is not None
        self.context_tokens: int | None = None
        """The server's own limit on a prompt and its response, if ``probe`` has found one."""
        self._concurrency_limit = threading.Semaphore(concurrency)
        self._finished = queue.SimpleQueue[tuple[int, Response | Refusal | Exception]]()

    def probe(self, request: Request) -> bool:
        """Send a trial request, and return whether the server gives exact token ids.

        If the server refuses even this request, our settings for it are wrong, which is fatal.
        """
        outcome = self._send_trial(request)
        if self.streams and not _has_ids(outcome):
            # SGLang gives ids only in a whole reply, and they matter more than what a loop wastes.
            could_stream = isinstance(outcome, Response)
            self.streams = False
            outcome = self._send_trial(request)
            self.streams = could_stream and not _has_ids(outcome)
        if isinstance(outcome, Refusal):
            raise ServerFailure(
                f"generate.endpoint: a trial request failed: {outcome.reason}\n"
                "If the server does not know a field, remove it, as in "
                "generate.extra_body='{return_token_ids: null}'. "
                "Finished conversations are kept: the same command resumes."
            )
        self.context_tokens = self._ask_for_context()
        return _has_ids(outcome)

    def submit(self, key: int, request: Request) -> None:
        # Unlike a pool's threads, daemons do not hold up Ctrl-C until their responses arrive.
        threading.Thread(target=self._worker, args=(key, request), daemon=True).start()

    def collect(self) -> dict[int, Response | Refusal]:
        """Wait up to a second for the next request to end."""
        try:
            key, outcome = self._finished.get(timeout=1)
        except queue.Empty:
            return {}
        if isinstance(outcome, Exception):
            raise outcome
        return {key: outcome}

    def _send_trial(self, request: Request) -> Response | Refusal:
        outcome = self._send_with_retries(request)
        if isinstance(outcome, Refusal) and self._names_a_neutral_field(outcome):
            # A server that does not know these fields has no defaults for them either.
            self.neutral_fields = {}
            outcome = self._send_with_retries(request)
        return outcome

    def _ask_for_context(self) -> int | None:
        """Read the ``max_model_len`` that vLLM and SGLang list, and other servers do not."""
        import openai

        options = {"max_retries": 0, "timeout": _MODELS_TIMEOUT_S}
        try:
            url = f"{self._settings.endpoint}/models"
            cards = json.loads(self._client.get(url, cast_to=bytes, options=options))["data"]
            lengths = {card["id"]: card.get("max_model_len") for card in cards}
            # A server of one model may answer to any name, and a LoRA's card has no length.
            return int(lengths.get(self._model) or cards[0]["max_model_len"])
        except (openai.APIError, ValueError, LookupError, TypeError, AttributeError):
            return None

    def _names_a_neutral_field(self, refusal: Refusal) -> bool:
        # Servers have no common code for an unknown field, but the reason quotes their reply.
        return any(name in refusal.reason for name in self.neutral_fields)

    def _worker(self, key: int, request: Request) -> None:
        with self._concurrency_limit:
            try:
                self._finished.put((key, self._send_with_retries(request)))
            except Exception as error:
                self._finished.put((key, error))

    def _send_with_retries(self, request: Request) -> Response | Refusal:
        """Retry an answer that the server broke off. The client itself retries HTTP errors."""
        retries = self._settings.retries
        for attempt in range(retries + 1):
            time.sleep(min(attempt * _RETRY_PAUSE_S, _LONGEST_PAUSE_S))
            outcome = self._send(request)
            if outcome is not None:
                return outcome
        return _refusal(f"the endpoint broke off its answer (generate.retries is {retries})")

    def _send(self, request: Request) -> Response | Refusal | None:
        """Ask for one response. Returns None if the server broke off its answer."""
        body = self._body(request)
        outcome = self._post(body, request)
        if IMAGE_ARGS_FIELD in body and _names_image_args(outcome):
            # The server may have been started with them, which its prompts will show.
            self._sends_image_args = False
            del body[IMAGE_ARGS_FIELD]
            outcome = self._post(body, request)
        if isinstance(outcome, Refusal) and _TOO_LONG.search(outcome.reason):
            # The server's context is shorter than it has told us, or its prompt longer than ours.
            # Without a limit it writes to the end of that context, which comes before our limit.
            limit = body.pop("max_tokens", None)
            # A trial's limit of 1 is never the obstacle.
            if limit not in (None, 1):
                return self._post(body, request)
        return outcome

    def _post(self, body: dict[str, Any], request: Request) -> Response | Refusal | None:
        import openai

        content = json.dumps(body).encode()
        try:
            if not body.get("stream"):
                reply = self._client.post(self._url, cast_to=httpx2.Response, content=content)
                return self._read(reply, request)
            with self._client.post(self._url, cast_to=object, content=content, stream=True) as sent:
                return self._read(sent.response, request)
        except httpx2.RequestError:
            return None  # It came in the midst of a stream, where the client does not retry.
        except openai.APIConnectionError as error:
            problem = self._excerpt(str(error.__cause__ or error))
        except openai.APIStatusError as error:
            status = error.status_code
            problem = f"HTTP {status} {self._excerpt(error.response.text)}"
            if status in _BAD_REQUEST_STATUSES:
                return _refusal(f"the endpoint answered {problem}")
            if status < 500 and status not in _TEMPORARY_STATUSES:
                if status in (401, 403):
                    suspects = "generate.api_key_env"
                else:
                    suspects = "generate.endpoint (often .../v1) and generate.served_model"
                raise ServerFailure(f"{self._url} answered {problem}\nCheck {suspects}.") from None
        raise ServerFailure(
            f"generate.endpoint: {self._url} still fails "
            f"(generate.retries is {self._settings.retries}): {problem}\n"
            "Finished conversations are kept: once the server is up, run the same command again."
        )

    def _body(self, request: Request) -> dict[str, Any]:
        max_tokens = request.max_new_tokens
        if self.context_tokens:
            # SGLang keeps one position spare. The server itself refuses a prompt that is too long.
            room = self.context_tokens - len(request.prompt_ids) - 1
            max_tokens = max(min(max_tokens, room), 1)
        has_image_args = request.images and self._sends_image_args
        body = {
            "model": self._model,
            "messages": [_for_the_server(message) for message in request.messages],
            "tools": request.tools or None,
            "max_tokens": max_tokens,
            **as_request(self._sampling),
            **self.neutral_fields,
            "seed": request.seed,
            "chat_template_kwargs": request.template_args or None,
            IMAGE_ARGS_FIELD: self._image_args if has_image_args else None,
            "stop_token_ids": self._stop_ids or None,
            "return_token_ids": True,
            "stream": self.streams or None,
            "stream_options": {"include_usage": True} if self.streams else None,
            **self._settings.extra_body,
        }
        return {name: value for name, value in body.items() if value is not None}

    def _read(self, reply: httpx2.Response, request: Request) -> Response | Refusal | None:
        """Read a chat completion, whole or streamed. Returns None if the server broke it off."""

        def has_loop(so_far: Reply) -> bool:
            outcome = self._parse(so_far, request)
            return bool(
                self._has_loop and isinstance(outcome, Response) and self._has_loop(outcome)
            )

        is_stream = reply.headers.get("Content-Type", "").startswith("text/event-stream")
        try:
            if is_stream:
                return self._parse(read_stream(reply.iter_bytes(), has_loop), request)
            return self._parse(json.loads(reply.read()), request)
        except ServerFailure:
            raise
        except (ValueError, LookupError, TypeError, AttributeError):
            sent = "a stream of other events" if is_stream else self._excerpt(reply.text)
            raise ServerFailure(
                f"generate.endpoint: {self._url} did not send a chat completion, but: {sent}"
            ) from None

    def _parse(self, reply: Reply, request: Request) -> Response | Refusal | None:
        choice = reply["choices"][0]
        finish_reason = choice.get("finish_reason")
        if finish_reason in _ABORTED_FINISH_REASONS:
            return None
        if finish_reason == "content_filter":
            return _refusal("the endpoint's content filter cut its answer")
        raw_message = {
            **choice["message"],
            "role": "assistant",
            "content": choice["message"].get("content") or "",
        }
        usage = reply.get("usage") or {}
        tokens = int(usage.get("completion_tokens") or 0)
        prompt_ids = reply.get("prompt_token_ids") or choice.get("prompt_token_ids")
        if request.images and prompt_ids:
            self._require_same_images(request, prompt_ids)
        # The first name is vLLM's, and the second SGLang's.
        ids = choice.get("token_ids") or choice.get("response_token_ids")
        # The server's ids are of use only if it tokenised the prompt as training will.
        if ids and prompt_ids in (None, request.served_ids or request.prompt_ids):
            raw_message["token_ids"] = ids
        try:
            (message,) = normalise_messages([raw_message])
        except RecordError as error:
            return _refusal(f"the endpoint's answer is of no use: {self._excerpt(str(error))}")
        return Response(message, stopped=not was_cut(choice), completion_tokens=tokens)

    def _require_same_images(self, request: Request, prompt_ids: list[int]) -> None:
        """A response to an image at another size is not what the target writes in training."""
        assert request.served_ids
        placeholder = request.served_ids[request.prompt_ids.index(request.images[0].id)]
        ours = request.served_ids.count(placeholder)
        theirs = prompt_ids.count(placeholder)
        # Some servers tell a prompt's ids as they were before its images got their tokens.
        if theirs not in (ours, len(request.images)):
            raise ServerFailure(
                f"generate.endpoint: the server gives a prompt's images {theirs:,} tokens, and "
                f"training would give them {ours:,}. {SAME_SIZES} "
                "Finished conversations are kept: the same command resumes."
            )

    def _excerpt(self, text: str) -> str:
        # Some servers quote the key, or the whole request, when they refuse it.
        return printable(" ".join(redact(without_image_data(text), self._secrets).split()), 300)


def without_image_data(text: str) -> str:
    """Remove the images that a server has quoted from a request."""
    return _IMAGE_DATA.sub("[an image]", text)


def read_key(variable: str | None) -> str:
    """Read the API key from the environment variable. Without a variable, the key is empty."""
    if variable is None:
        return ""
    key = os.environ.get(variable, "").strip()
    # The HTTP library's own complaint about a bad header would quote the key.
    if not (key and key.isascii() and key.isprintable()):
        raise UserError(
            "generate.api_key_env: the variable that it names must hold the key, "
            "as one line of ASCII."
        )
    return key


def _names_image_args(outcome: Response | Refusal | None) -> bool:
    return isinstance(outcome, Refusal) and IMAGE_ARGS_FIELD in outcome.reason


def _has_ids(outcome: Response | Refusal) -> bool:
    return isinstance(outcome, Response) and "token_ids" in outcome.message


def _refusal(reason: str) -> Refusal:
    return Refusal(reason, by_server=True)


def _client(settings: GenerateConfig, key: str) -> Any:
    import openai  # Slow to import, and local generation does without it.

    headers = {"Content-Type": "application/json", "User-Agent": "ds-dflash"}
    if key:
        headers["Authorization"] = f"Bearer {key}"

    def replace_headers(request: httpx2.Request) -> None:
        # The library adds headers from OPENAI_* variables, which are meant for another server.
        request.headers = httpx2.Request(
            request.method, request.url, headers=headers, content=request.content
        ).headers

    with (
        explained("generate.endpoint: the proxy variables cannot be used", ImportError, ValueError),
        hiding_url_passwords(),
    ):
        http = httpx2.Client(
            # A redirect would carry the key to a host that the user did not name.
            follow_redirects=False,
            # The backend limits the concurrency itself. No connection is kept, since a server may
            # close an idle one just as it is used again.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            event_hooks={"request": [replace_headers]},
        )
    return openai.OpenAI(
        base_url=settings.endpoint,
        api_key="unused",  # The client needs one, and would otherwise take OPENAI_API_KEY.
        max_retries=settings.retries,
        timeout=settings.timeout_s,
        http_client=http,
    )


def _for_the_server(message: Message) -> Message:
    """Put a message of the history in the form of OpenAI's API.

    That drops empty lists and the keys with which ds_dflash notes how an answer was written, such
    as ``token_ids``. The arguments of tool calls become JSON text.
    """
    sent = {name: value for name, value in message.items() if name not in MARKS and value != []}
    return with_text_arguments(with_parts_as_content(sent))
