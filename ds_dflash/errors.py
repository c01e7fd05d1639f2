"""The error for mistakes that the user can put right."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from ds_dflash.redaction import redact

_SETTING_NAMES: ContextVar[Mapping[str, str]] = ContextVar("setting_names")


class UserError(ValueError):
    """A mistake that is shown with no traceback, so its message must name cause and remedy."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(each) if isinstance(each, str) else each for each in args))


def reason(error: BaseException) -> str:
    """Return what a library's error says, as part of a sentence."""
    text = getattr(error, "strerror", None) or str(error).strip() or repr(error)
    first, *rest = (line.strip() for line in text.splitlines() if line.strip())
    # A line that ends in a colon only introduces the cause.
    if first.endswith(":") and rest:
        first = f"{first} {rest[0]}"
    return first.rstrip(".,")


@contextmanager
def explained(problem: str, *kinds: type[Exception], remedy: str = "") -> Iterator[None]:
    """Turn errors of these ``kinds`` into the ``UserError`` "problem: their reason. remedy"."""
    try:
        yield
    except kinds as error:
        if isinstance(error, UserError) and UserError not in kinds:
            raise
        raise UserError(f"{problem}: {reason(error)}. {remedy}".rstrip()) from None


def setting_name(key: str) -> str:
    """What a message should call a key of the run config: the key, or the flag that gave it."""
    return _SETTING_NAMES.get({}).get(key, key)


@contextmanager
def using_setting_names(names: Mapping[str, str]) -> Iterator[None]:
    """Make ``setting_name`` return these names, by key, for a command that takes flags instead."""
    token = _SETTING_NAMES.set(names)
    try:
        yield
    finally:
        _SETTING_NAMES.reset(token)
