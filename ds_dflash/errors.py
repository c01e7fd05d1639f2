"""The error for mistakes that the user can put right, and turning libraries' errors into it."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from ds_dflash.redaction import LogFilter, redact

_SETTING_NAMES: ContextVar[Mapping[str, str]] = ContextVar("setting_names")
_URI_FILTER = LogFilter()


class UserError(ValueError):
    """A mistake that is shown with no traceback, so its message must name cause and remedy."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(each) if isinstance(each, str) else each for each in args))


def reason(error: BaseException) -> str:
    """Return what a library's error says, as part of a sentence."""
    text = getattr(error, "strerror", None) or str(error).strip() or repr(error)
    if isinstance(error, ImportError):
        # transformers wraps its advice on what to install over several lines.
        text = " ".join(text.split())
    first, *rest = (line.strip() for line in text.splitlines() if line.strip())
    # A line that ends in a colon only introduces the cause.
    if first.endswith(":") and rest:
        first = f"{first} {rest[0]}"
    return first.rstrip(".,")


@contextmanager
def explained(problem: str, *kinds: type[Exception], remedy: str = "") -> Iterator[None]:
    """Turn errors of these ``kinds`` into the ``UserError`` "problem: their reason. remedy".

    A ``UserError`` passes through unchanged, unless it is named among the ``kinds``.
    """
    try:
        yield
    except kinds as error:
        if isinstance(error, UserError) and UserError not in kinds:
            raise
        raise UserError(f"{problem}: {reason(error)}. {remedy}".rstrip()) from None


@contextmanager
def hiding_url_passwords() -> Iterator[None]:
    """Keep passwords in HF_ENDPOINT and the proxy variables out of what HTTP libraries say.

    Use it around each call to the Hub, whose client logs the URL at each retry, and wherever an
    HTTP client is created.
    """
    # Every command imports this module, and most need no HTTP.
    import httpx2

    for handler in logging.getLogger("huggingface_hub").handlers:
        handler.addFilter(_URI_FILTER)
    try:
        yield
    except httpx2.InvalidURL:
        # That error quotes a part of the password, which it takes for the port.
        raise UserError(
            "HF_ENDPOINT or one of the proxy variables is no valid URL. "
            "In a password, write /, ? and # as %2F, %3F and %23."
        ) from None


def setting_name(key: str) -> str:
    """What a message should call a key of the run config: the key, or the flag that gave it."""
    return _SETTING_NAMES.get({}).get(key, key)


@contextmanager
def using_setting_names(names: Mapping[str, str]) -> Iterator[None]:
    """Make ``setting_name`` return ``names[key]`` inside this block.

    A command that takes flags in place of config keys uses it, so that messages name its flags.
    """
    token = _SETTING_NAMES.set(names)
    try:
        yield
    finally:
        _SETTING_NAMES.reset(token)
