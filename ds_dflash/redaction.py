"""Keeping passwords, keys and the user's text out of messages, files and trackers."""

import json
import logging
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import yaml

HIDDEN = "***"
# Drivers and gateways have many names for a secret, so it is the others that are listed.
_PLAIN_OPTIONS = {
    *(
        "application_name",
        "charset",
        "check_same_thread",
        "connect_timeout",
        "driver",
        "host",
        "mode",
        "port",
    ),
    *("ssl_ca", "sslcert", "sslmode", "sslrootcert", "timeout", "unix_socket", "uri", "user"),
}
_SECRET_NAME = re.compile(
    r"(key|secret|password|authorization|(^|api|access|auth)[-_]?token)$", re.IGNORECASE
)
# Taken for a path, a URI loses one of its slashes.
_URI = re.compile(r"(https?:/|://)\S*[^\s'\",.:;)]", re.IGNORECASE)
_WHOLE_URI = re.compile(r"\b[a-z]{2,20}://\S+", re.IGNORECASE)
_CREDENTIALS = re.compile(r"\bBearer \S")
_TEXT_HASH = re.compile(r"text [0-9a-f]{8}")
_PARTS = re.compile(r"[^\s/@:?#&;=,\[\]]{3,}")


def split_secrets(uri: str) -> tuple[str, list[str]]:
    """The URI as it may be shown, and what was taken out of it."""
    # The scheme may have been forgotten or mistyped.
    scheme, mark, rest = uri.partition("://") if "://" in uri else ("", "", uri)
    # People leave / ? # and @ in a password unescaped, and a parser would take what follows for the host or the path.
    login, at, place = ("", "", rest) if rest.startswith(("/", "file:")) else rest.rpartition("@")
    try:
        query = urlsplit(
            f"//{quote(login, errors='replace')}{at}{place}", allow_fragments=False
        ).query
    except ValueError:
        return f"{scheme}{mark}{HIDDEN}", [rest]
    if "=" in login.partition("?")[2]:
        # Either the password has a ?, or an option has an @.
        return f"{scheme}{mark}{HIDDEN}", [
            login.partition(":")[2],
            rest.partition("?")[2].partition("=")[2],
        ]
    secrets = []
    user, colon, password = login.partition(":")
    if colon:
        login, secrets = f"{user}:{HIDDEN}", [password]
    elif user and "/" not in user and scheme.lower() in ("http", "https"):
        login, secrets = HIDDEN, [user]  # a token in the user's place
    if options := [
        pair for pair in parse_qsl(query, keep_blank_values=True) if pair[0] not in _PLAIN_OPTIONS
    ]:
        place = f"{place.partition('?')[0]}?{HIDDEN}"
        secrets += [value or name for name, value in options]
    return f"{scheme}{mark}{login}{at}{place}", secrets


def has_unescaped_password(uri: str) -> bool:
    """Whether a strict parser would end the login before the last @."""
    login = uri.partition("://")[2].rpartition("@")[0]
    return ":" in login and any(mark in login for mark in "/?#")


def is_http_url(uri: str) -> bool:
    """With a host, a usable port if any, and no fragment."""
    try:
        url = urlsplit(uri)
        return (
            url.scheme in ("http", "https")
            and bool(url.hostname)
            and url.port != 0
            and not url.fragment
        )
    except ValueError:  # It quotes the part that it cannot read.
        return False


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Without the secrets of any URIs in it, and without ``secrets``, of which a library may quote a part."""
    text = _URI.sub(lambda found: split_secrets(found[0])[0], text)
    forms = {
        form
        for each in secrets
        for form in (each, unquote(each), json.dumps(each)[1:-1])
        if len(form) > 2
    }
    for secret in sorted(
        forms | {part for form in forms for part in _PARTS.findall(form)}, key=len, reverse=True
    ):
        text = re.sub(re.escape(secret), HIDDEN, text, flags=re.IGNORECASE)
    return text


class LogFilter:
    """Redacts what a library logs on a handler of its own."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._secrets = list(secrets)

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = redact(record.getMessage(), self._secrets), None
        record.exc_info = None
        return True


def is_template_text(setting: str) -> bool:
    """Whether ``data.chat_template`` is the template itself, and not the name of its file."""
    return "{{" in setting or "{%" in setting


def without_text(value: Any, key: str = "") -> Any:
    """Settings, nested or by dotted key, with a hash in place of the user's own text. A hash stays as it is."""
    if _is_users_text(key, value):
        return value if _TEXT_HASH.fullmatch(str(value)) else _text_hash(value)
    if isinstance(value, dict):
        return {
            name: without_text(item, f"{key}.{name}" if key else name)
            for name, item in value.items()
        }
    return value


def _is_users_text(key: str, value: Any) -> bool:
    if key.startswith("data.template_args."):
        return isinstance(value, str | list | dict)
    if key == "data.chat_template":
        return isinstance(value, str) and is_template_text(value)
    return key == "data.system" and isinstance(value, str)


def _text_hash(value: Any) -> str:
    return f"text {zlib.crc32(json.dumps(value, sort_keys=True).encode()):08x}"


def shown_setting(key: str, value: Any) -> Any:
    """A JSON value of the run config, under its dotted key, as others may see it."""
    if _is_users_text(key, value):
        return without_text(value, key)
    if isinstance(value, dict):
        return {
            name: shown_setting(f"{key}.{name}" if key else name, item)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [shown_setting(key, item) for item in value]
    if not isinstance(value, str):
        return (
            HIDDEN
            if value and key.startswith("generate.extra_body.") and _SECRET_NAME.search(key)
            else value
        )
    # A server may want its key in any field, and some keys pass for the name of a variable.
    if key.startswith("generate.extra_body") or (
        key == "generate.api_key_env" and not value.isupper()
    ):
        return HIDDEN
    return split_secrets(value)[0] if key == "mlflow.tracking_uri" else redact(value)


def shown_config(text: str) -> str:
    """Return a run config's YAML as others may see it."""
    shown = shown_setting("", yaml.safe_load(text))
    return yaml.safe_dump(shown, sort_keys=False, allow_unicode=True)


def holds_secret(key: str, value: Any) -> bool:
    """Whether a value of the run config, under its dotted key, is known to have a password or key in it."""
    if isinstance(value, dict):
        return any(
            holds_secret(f"{key}.{name}" if key else name, item) for name, item in value.items()
        )
    if isinstance(value, list):
        return any(holds_secret(key, item) for item in value)
    if key.startswith("generate.extra_body.") and _SECRET_NAME.search(key.rpartition(".")[2]):
        return bool(value)
    if not isinstance(value, str):
        return False
    if key == "mlflow.tracking_uri":
        return bool(split_secrets(value)[1])
    if key == "generate.api_key_env":
        return not value.isupper() and value not in os.environ
    if key.startswith("generate.extra_body.") and _CREDENTIALS.search(value):
        return True
    return any(_has_login_or_key(found[0]) for found in _WHOLE_URI.finditer(value))


def _has_login_or_key(uri: str) -> bool:
    """Most options of a link, such as one in a system prompt, are no secret."""
    place, _, query = uri.partition("?")
    return bool(split_secrets(place)[1]) or any(
        _SECRET_NAME.search(name) for name, _ in parse_qsl(query)
    )


def comparable(value: Any, name: str = "") -> Any:
    """Some JSON with a short hash in place of each text, so that a change shows. A key may be renewed unnoticed."""
    if _SECRET_NAME.search(name):
        return HIDDEN
    if isinstance(value, dict):
        return {key: comparable(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(comparable, value))
    return _text_hash(value) if isinstance(value, str) else value


def without_values(words: Iterable[str]) -> str:
    """Words of a command line that were not understood, and so may hold anything: only the names among them."""
    return (
        " ".join(word.partition("=")[0] for word in words if word.startswith("-"))
        or "a word that follows no flag"
    )


def without_value(key: str) -> str:
    """A config's key that has run into its value, as one does where a colon has no space after it."""
    return re.sub(r"([:=]).+", rf"\1{HIDDEN}", key, count=1, flags=re.DOTALL)


def texts_in(value: Any) -> Iterator[str]:
    """All text among the values of some JSON."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
