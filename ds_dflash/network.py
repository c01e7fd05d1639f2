"""What the HTTP libraries say of the addresses in the environment, which may hold a password."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import httpx2

from ds_dflash.errors import UserError
from ds_dflash.redaction import LogFilter

_ANY_URI = LogFilter()


@contextmanager
def quoting_no_password() -> Iterator[None]:
    """For asking the Hub, which logs the address at each retry, and for making an HTTP client."""
    for handler in logging.getLogger("huggingface_hub").handlers:
        handler.addFilter(_ANY_URI)
    try:
        yield
    except httpx2.InvalidURL:
        # It would quote a part of the password, which it takes for the port.
        raise UserError(
            "HF_ENDPOINT or one of the proxy variables is no valid URL. "
            "In a password, write /, ? and # as %2F, %3F and %23."
        ) from None
