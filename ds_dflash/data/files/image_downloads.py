"""Fetching the images at http(s) URLs, each only once.

A run reads its data several times, and must get the same records each time. So the outcome of each
request is kept in the cache folder, whether that is an image or a failure.
"""

import hashlib
import re
import time
import weakref
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from ds_dflash.config.data import DataConfig
from ds_dflash.disk import publish, write_whole
from ds_dflash.errors import explained, hiding_url_passwords
from ds_dflash.images.urls import MAX_BYTES, ImageError, to_url
from ds_dflash.redaction import HIDDEN

if TYPE_CHECKING:
    import httpx2

TIMEOUT_S = 30
_MAX_REDIRECTS = 5


class ImageDownloads:
    """The images that have been fetched, under the hashes of their URLs."""

    def __init__(self, config: DataConfig) -> None:
        self._config = config
        self.failed: set[str] = set()
        """The hashes of the URLs that were asked for, and gave no image."""

    def fetch(self, url: str) -> bytes:
        """Return the image at a URL, or raise ``ImageError``."""
        name = hashlib.sha256(url.encode(errors="surrogatepass")).hexdigest()
        remedy = "Set data.cache_dir to a folder with room that you may write to."
        with explained(f"Cannot keep images in {self._folder}", OSError, remedy=remedy):
            if not self._is_known(name):
                self._download(url, name)
            if not self.has_failed(name):
                return (self._folder / name).read_bytes()
            self.failed.add(name)
            problem = (self._failures / name).read_text("utf-8")
        raise ImageError(f"{problem}; delete {self._failures} to fetch such images again")

    def has_failed(self, name: str) -> bool:
        """Whether a failure is kept for the URL with this hash."""
        return (self._failures / name).exists()

    @cached_property
    def _folder(self) -> Path:
        return self._config.cache_root / "fetched"

    @property
    def _failures(self) -> Path:
        return self._folder / "failed"

    def _is_known(self, name: str) -> bool:
        return (self._folder / name).exists() or self.has_failed(name)

    def _download(self, url: str, name: str) -> None:
        # Who may read the URL is not known.
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        # All ranks read the data, and must agree on the outcome.
        with FileLock(self._folder / "lock"):
            if self._is_known(name):
                return
            try:
                content = self._request(url)
                to_url(content)  # This only checks that it is an image, and not an error page.
            except ImageError as error:
                self._failures.mkdir(exist_ok=True)
                write_whole(self._failures / name, str(error))
                return
            draft = self._folder / "download.partial"
            draft.write_bytes(content)
            publish(draft, self._folder / name)

    @cached_property
    def _client(self) -> "httpx2.Client":
        import httpx2  # Most data needs no HTTP.

        with hiding_url_passwords():
            client = httpx2.Client(timeout=TIMEOUT_S)
        weakref.finalize(self, client.close)
        return client

    def _request(self, url: str) -> bytes:
        import httpx2

        client = self._client
        deadline = time.monotonic() + TIMEOUT_S
        try:
            request = client.build_request("GET", url)
            # If the client followed redirects itself, it would read their bodies without a limit.
            for _ in range(_MAX_REDIRECTS + 1):
                with closing(client.send(request, stream=True)) as response:
                    if response.next_request is None:
                        return _body(response, deadline)
                    request = response.next_request
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            # The error's own text may quote the URL.
            raise ImageError(f"could not be fetched ({type(error).__name__})") from None
        raise ImageError("could not be fetched (too many redirects)")


def _body(response: "httpx2.Response", deadline: float) -> bytes:
    if not response.is_success:
        raise ImageError(f"could not be fetched (HTTP {response.status_code})")
    content = bytearray()
    for chunk in response.iter_bytes():
        content += chunk
        if len(content) > MAX_BYTES:
            raise ImageError(f"is larger than the limit of {MAX_BYTES >> 20} MiB")
        if time.monotonic() > deadline:
            raise ImageError(f"could not be fetched within {TIMEOUT_S} s")
    return bytes(content)


def shown_url(url: str) -> str:
    """A URL's scheme and host. Its login, path and query may each hold a secret."""
    scheme, _, rest = url.partition("://")
    host = re.split(r"[/?#]", rest)[0].rpartition("@")[2]
    # A later @ may end a password that has a slash, of which this would show a part.
    is_certain = "@" not in rest.partition(host)[2]
    return f"{scheme}://{host if is_certain else HIDDEN}/..."
