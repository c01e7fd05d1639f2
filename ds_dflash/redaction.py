"""Keeping passwords, keys and the user's text out of messages, files and trackers.

*The user's text* is what a config may hold of private prose: ``data.system``, a chat template that
is given inline, and the texts, lists and dicts in ``data.template_args``.
"""

import json
import logging
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import yaml

HIDDEN = "***"
# The options in a URI's query that are no secret. Database drivers and gateways have too many names
# for a secret to list, so any other option counts as one.
_PLAIN_OPTIONS = {
    "application_name",
    "charset",
    "check_same_thread",
    "connect_timeout",
    "driver",
    "host",
    "mode",
    "port",
    "ssl_ca",
    "sslcert",
    "sslmode",
    "sslrootcert",
    "timeout",
    "unix_socket",
    "uri",
    "user",
}
_SECRET_NAME = re.compile(
    r"(key|secret|password|authorization|(^|api|access|auth)[-_]?token)$", re.IGNORECASE
)
# A URI that was taken for a path has lost one of its slashes.
_URI = re.compile(r"(https?:/|://)\S*[^\s'\",.:;)]", re.IGNORECASE)
_WHOLE_URI = re.compile(r"\b[a-z]{2,20}://\S+", re.IGNORECASE)
_STORE_KEY = re.compile(
    r"(AWS|AZURE|FSSPEC|GCS|GOOGLE|HF)_\w*(KEY|KEY_ID|SECRET|TOKEN|PASSWORD|CONNECTION_STRING)"
)
_CREDENTIALS = re.compile(r"\bBearer \S")
_TEXT_HASH = re.compile(r"text [0-9a-f]{8}")
_SECRET_PARTS = re.compile(r"[^\s/@:?#&;=,\[\]]{3,}")
"""Matches each stretch of a secret between a URI's delimiters, as a library may quote just one."""


# Secrets in URIs and messages


def split_secrets(uri: str) -> tuple[str, list[str]]:
    """Return the URI as it may be shown, and the secrets that were taken out of it."""
    # The scheme may have been forgotten or mistyped.
    scheme, separator, rest = uri.partition("://") if "://" in uri else ("", "", uri)
    all_hidden = f"{scheme}{separator}{HIDDEN}"
    # People leave / ? # and @ in a password unescaped, and a parser would take what follows for the
    # host or the path. So the login ends at the last @.
    is_path = rest.startswith(("/", "file:"))
    login, at, location = ("", "", rest) if is_path else rest.rpartition("@")
    try:
        escaped = f"//{quote(login, errors='replace')}{at}{location}"
        query = urlsplit(escaped, allow_fragments=False).query
    except ValueError:
        return all_hidden, [rest]

    user, colon, password = login.partition(":")
    if "=" in login.partition("?")[2]:
        # Either the password has a ?, or an option has an @.
        option_value = rest.partition("?")[2].partition("=")[2]
        return all_hidden, [password, option_value]

    secrets = []
    if colon:
        login = f"{user}:{HIDDEN}"
        secrets.append(password)
    elif user and "/" not in user and scheme.lower() in ("http", "https"):
        # A token stands in the user's place.
        login = HIDDEN
        secrets.append(user)
    options = parse_qsl(query, keep_blank_values=True)
    secret_options = [value or name for name, value in options if name not in _PLAIN_OPTIONS]
    if secret_options:
        location = f"{location.partition('?')[0]}?{HIDDEN}"
    return f"{scheme}{separator}{login}{at}{location}", secrets + secret_options


def has_unescaped_password(uri: str) -> bool:
    """Say whether a strict parser would end the login before the last @."""
    login = uri.partition("://")[2].rpartition("@")[0]
    return ":" in login and any(mark in login for mark in "/?#")


def is_http_url(uri: str) -> bool:
    """Say whether this is an HTTP URL with a host, a usable port if any, and no fragment."""
    try:
        url = urlsplit(uri)
        return (
            url.scheme in ("http", "https")
            and bool(url.hostname)
            and url.port != 0
            and not url.fragment
        )
    except ValueError:  # The error must not be shown: it quotes the part that is unreadable.
        return False


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Hide the secrets of any URIs in a text, and the given ``secrets``.

    A library may quote a secret decoded, escaped or only in part, so those forms are hidden too.
    """
    text = _URI.sub(lambda found: split_secrets(found[0])[0], text)
    forms = set()
    for secret in secrets:
        for form in (secret, unquote(secret), json.dumps(secret)[1:-1]):
            if len(form) > 2:
                forms.update([form, *_SECRET_PARTS.findall(form)])
    for form in sorted(forms, key=len, reverse=True):
        text = re.sub(re.escape(form), HIDDEN, text, flags=re.IGNORECASE)
    return text


def store_keys(environment: Mapping[str, str]) -> list[str]:
    """Return the keys to object stores that are in these variables."""
    return [value.strip() for name, value in environment.items() if _STORE_KEY.fullmatch(name)]


class LogFilter:
    """Redacts what a library logs on a handler of its own."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._secrets = list(secrets)

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg = redact(record.getMessage(), self._secrets)
        record.args = None
        record.exc_info = None
        return True


# Secrets and the user's text in settings


def is_template_text(setting: str) -> bool:
    """Say whether ``data.chat_template`` is the template itself, and not the name of its file."""
    return "{{" in setting or "{%" in setting


def without_text(value: Any, key: str = "") -> Any:
    """Return settings, nested or by dotted key, with a hash in place of the user's own text.

    What is a hash already stays as it is.
    """
    if _is_users_text(key, value):
        return value if _TEXT_HASH.fullmatch(str(value)) else _text_hash(value)
    if isinstance(value, dict):
        return {name: without_text(item, _dotted(key, name)) for name, item in value.items()}
    return value


def _dotted(section: str, name: str) -> str:
    return f"{section}.{name}" if section else name


def _is_users_text(key: str, value: Any) -> bool:
    if key.startswith("data.template_args."):
        return isinstance(value, str | list | dict)
    if key == "data.chat_template":
        return isinstance(value, str) and is_template_text(value)
    return key == "data.system" and isinstance(value, str)


def _text_hash(value: Any) -> str:
    return f"text {zlib.crc32(json.dumps(value, sort_keys=True).encode()):08x}"


def shown_setting(key: str, value: Any) -> Any:
    """Return a JSON value of the run config, which has this dotted key, as others may see it.

    Secrets are hidden, and the user's text is hashed. The key "" stands for the whole config.
    """
    if _is_users_text(key, value):
        return without_text(value, key)
    if isinstance(value, dict):
        return {name: shown_setting(_dotted(key, name), item) for name, item in value.items()}
    if isinstance(value, list):
        return [shown_setting(key, item) for item in value]
    if not isinstance(value, str):
        has_secret_name = key.startswith("generate.extra_body.") and _SECRET_NAME.search(key)
        return HIDDEN if value and has_secret_name else value
    # A server may want its API key in any field of the request.
    if key.startswith("generate.extra_body"):
        return HIDDEN
    # The user may have given the API key itself, as some keys pass for the name of a variable.
    if key == "generate.api_key_env" and not value.isupper():
        return HIDDEN
    return split_secrets(value)[0] if key == "mlflow.tracking_uri" else redact(value)


def shown_config(text: str) -> str:
    """Return a run config's YAML as others may see it."""
    shown = shown_setting("", yaml.safe_load(text))
    return yaml.safe_dump(shown, sort_keys=False, allow_unicode=True)


def holds_secret(key: str, value: Any) -> bool:
    """Say whether a config value, which has this dotted key, is known to hold a password or key."""
    if isinstance(value, dict):
        return any(holds_secret(_dotted(key, name), item) for name, item in value.items())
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
    location, _, query = uri.partition("?")
    if split_secrets(location)[1]:
        return True
    # Most query options of a URL, such as one in a system prompt, are no secret.
    return any(_SECRET_NAME.search(name) for name, _ in parse_qsl(query))


def comparable(value: Any, name: str = "") -> Any:
    """Return a JSON value in a form that is safe to store, and in which a change still shows.

    Each text becomes a short hash. A value whose ``name`` suggests a secret is hidden outright, so
    renewing an API key does not count as a change.
    """
    if _SECRET_NAME.search(name):
        return HIDDEN
    if isinstance(value, dict):
        return {key: comparable(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(comparable, value))
    return _text_hash(value) if isinstance(value, str) else value


def without_values(words: Iterable[str]) -> str:
    """Return only the flags among words of a command line that were not understood.

    The other words are left out, since they may hold a secret.
    """
    flags = [word.partition("=")[0] for word in words if word.startswith("-")]
    return " ".join(flags) or "a word that follows no flag"


def without_value(key: str) -> str:
    """Hide a value that has become part of a config key. YAML reads ``name:value`` as one key."""
    return re.sub(r"([:=]).+", rf"\1{HIDDEN}", key, count=1, flags=re.DOTALL)


def texts_in(value: Any) -> Iterator[str]:
    """Yield each string in a JSON value, but not the keys of its objects."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
