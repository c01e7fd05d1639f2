"""HTTP requests to one server, with errors that name it and never show its key."""

import asyncio
import json
import time
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import aiohttp

from ds_dflash.errors import UserError, reason
from ds_dflash.generation.endpoint import without_image_data
from ds_dflash.redaction import redact
from ds_dflash.terminal import printable

Result = TypeVar("Result")

_CONNECT_S = 30
_SILENCE_S = 900
_EVENT = b"data:"
_LAST_EVENT = b"[DONE]"
_ABSENT_STATUSES = (404, 501)
"""With these a server says that it has no such page, or was started without it."""


@dataclass(frozen=True)
class Answer:
    """The body of a server's answer, and when it came."""

    body: bytes
    first_event_s: float
    """The seconds from sending the request to the first event, if the answer is a stream."""
    seconds: float

    def json(self) -> Any:
        return json.loads(self.body)

    def events(self, last: int = 0) -> list[Any]:
        """Parse the ``last`` events of a stream, or else all of them."""
        lines = [line for line in self.body.splitlines() if line.startswith(_EVENT)]
        texts = [line.removeprefix(_EVENT).strip() for line in lines[-last:]]
        return [json.loads(text) for text in texts if text != _LAST_EVENT]


class Client:
    """Talks to the server at ``url``, which the user gave as the option ``flag``."""

    def __init__(self, flag: str, url: str, key: str) -> None:
        self.name = f"{flag} {url}"
        self._root = url.removesuffix("/v1")
        self._key = key
        self._has_answered = False

    async def page(self, path: str) -> Answer | None:
        """Get a page. Returns None if the server does not have it."""
        status, answer = await self._exchange("GET", path, None)
        if status in _ABSENT_STATUSES:
            return None
        self._check(path, status, answer)
        return answer

    async def post(self, path: str, body: dict[str, Any]) -> Answer:
        """Send ``body`` without its fields that are None."""
        stated = {name: value for name, value in body.items() if value is not None}
        status, answer = await self._exchange("POST", path, stated)
        self._check(path, status, answer)
        return answer

    def error(self, problem: str) -> UserError:
        """An error whose sentence has the server as its subject."""
        return UserError(f"{self.name} {problem}")

    def excerpt(self, text: object) -> str:
        # Some servers quote the key, or the whole request, when they refuse it.
        shown = redact(without_image_data(str(text)), [self._key])
        return printable(" ".join(shown.split()), 300)

    @contextmanager
    def reading(self, path: str) -> Iterator[None]:
        """Explain a failure to find the expected fields in the answer from ``path``."""
        try:
            yield
        except UserError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            # The answer is not quoted, since SGLang's settings include its keys.
            raise self.error(
                f"answered {path} in a form that is not vLLM's, SGLang's or llama.cpp's "
                f"({type(error).__name__}: {self.excerpt(error)})."
            ) from None

    async def _exchange(self, method: str, path: str, body: Any) -> tuple[int, Answer]:
        headers = {"User-Agent": "ds-dflash"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_S, sock_read=_SILENCE_S)
        received = bytearray()
        first_event_s = 0.0
        started = time.perf_counter()
        try:
            # Each request has its own connection, since a server may close an idle one just as it
            # is used again. A redirect would carry the prompts to a host that was not named.
            async with aiohttp.request(
                method,
                self._root + path,
                json=body,
                headers=headers,
                timeout=timeout,
                allow_redirects=False,
            ) as response:
                # Nothing is parsed here, so that one core keeps up with hundreds of streams.
                async for piece in response.content.iter_any():
                    received += piece
                    if not first_event_s and _EVENT in piece:
                        first_event_s = time.perf_counter() - started
                seconds = time.perf_counter() - started
        except (aiohttp.ClientError, OSError) as error:
            raise self._lost(error) from None
        self._has_answered = True
        return response.status, Answer(bytes(received), first_event_s, seconds)

    def _lost(self, error: Exception) -> UserError:
        cause = self.excerpt(reason(error))
        if not self._has_answered:
            return self.error(f"cannot be reached: {cause}. Check that the server is up.")
        return self.error(
            f"stopped answering midway: {cause}. It may have crashed or restarted, so there is no "
            "figure. See its log."
        )

    def _check(self, path: str, status: int, answer: Answer) -> None:
        if status == 200:
            return
        said = self.excerpt(answer.body.decode(errors="replace"))
        if status in (401, 403):
            remedy = "Put its key in an environment variable, and name that with --api-key-env."
        else:
            remedy = "A request failed, so there is no figure."
        raise self.error(f"answered {path} with HTTP {status} {said}\n{remedy}")


def run(work: Coroutine[Any, Any, Result]) -> Result:
    """Wait for a coroutine. It gets a thread, as a notebook's own already has an event loop."""
    with closing(asyncio.new_event_loop()) as loop, ThreadPoolExecutor(1) as pool:
        task = loop.create_task(work)
        try:
            return pool.submit(loop.run_until_complete, task).result()
        except ExceptionGroup as failures:
            # When a server goes down, all the requests that are under way fail alike.
            raise failures.exceptions[0] from None
        finally:
            loop.call_soon_threadsafe(task.cancel)
