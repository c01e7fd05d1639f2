"""Putting an export in a repository of the Hugging Face Hub, in one commit."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2
from huggingface_hub import CommitOperationAdd, HfApi, ModelInfo, get_token
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from ds_dflash import migrations
from ds_dflash.errors import UserError, explained, reason
from ds_dflash.exports.card import naming_repository, renewed
from ds_dflash.exports.served_files import (
    CARD,
    CONFIG,
    WEIGHTS,
    check_export_folder,
    read_shape,
    read_weights,
)
from ds_dflash.network import quoting_no_password
from ds_dflash.redaction import redact
from ds_dflash.terminal import show

_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."
_EXPORT_AGAIN = "`ds-dflash export OUTPUT_DIR/checkpoints/step-N --out FOLDER` writes a new card."
_FILES_SHOWN = 5


def upload_export(folder: Path, repo: str, public: bool) -> str:
    """Returns the repository's address. Nothing there changes until all checks have passed."""
    with explained("REPO must be OWNER/NAME or NAME", ValueError):
        validate_repo_id(repo)
    card = _publishable_card(folder)
    if not (token := get_token()):
        raise UserError(f"There is no token for the Hub. {_LOG_IN}")
    hub = HfApi(token=token)
    with _explaining(hub.endpoint, repo, token), quoting_no_password():
        user = hub.whoami()["name"]
        repo = repo if "/" in repo else f"{user}/{repo}"
        try:
            present = hub.model_info(repo)
        except RepositoryNotFoundError:
            hub.create_repo(repo, private=not public)
            # An organisation's rules, or a mirror, may not grant what was asked.
            present = hub.model_info(repo)
        _check_visibility(repo, bool(present.private), public)
        _check_content(hub, repo, present)
        files = [CommitOperationAdd(name, folder / name) for name in (WEIGHTS, CONFIG)]
        files.append(CommitOperationAdd(CARD, naming_repository(card, repo).encode()))
        hub.create_commit(
            repo, files, commit_message="Upload the drafter", parent_commit=present.sha
        )
    return redact(f"{hub.endpoint}/{repo}")


def _publishable_card(folder: Path) -> str:
    """It also refuses a folder that holds no whole export."""
    # The readers would take any other name for a repository.
    if not folder.is_dir():
        raise UserError(f"'{folder}' is not a folder. Name an export, such as OUTPUT_DIR/drafter.")
    read_weights(str(folder))
    try:
        digests = check_export_folder(folder)
    except UserError:
        raise UserError(
            f"ds-dflash did not export the drafter in '{folder}'; upload it with `hf upload`."
        ) from None
    with explained(
        f"Cannot read the card {folder / CARD}", OSError, UnicodeError, remedy=_EXPORT_AGAIN
    ):
        card = (folder / CARD).read_bytes().decode()
    if (line := migrations.line_with_local_path(card)) is None:
        return card
    if hashlib.sha256(card.encode()).hexdigest() != digests[CARD]:
        raise UserError(
            f"{folder / CARD} names a local folder in line {line}, and has been edited, so it is not rewritten. "
            f"Take out its local paths. Or: {_EXPORT_AGAIN}"
        )
    show(
        f"{folder / CARD} is an earlier release's, and names local folders. The Hub gets a new card with its figures."
    )
    return renewed(card, read_shape(str(folder)), folder)


def _check_visibility(repo: str, private: bool, public: bool) -> None:
    if not private and not public:
        raise UserError(
            f"{repo} is public, so nothing was uploaded. Pass --public, or name another repository."
        )
    if private and public:
        raise UserError(
            f"{repo} is private, and opening it would publish its history too, so nothing was uploaded. "
            "Make it public in its settings on the Hub, leave out --public, or name another repository."
        )


def _check_content(hub: HfApi, repo: str, present: ModelInfo) -> None:
    names = sorted({file.rfilename for file in present.siblings or ()} - {".gitattributes"})
    if names and not (
        {WEIGHTS, CONFIG} <= set(names) and _has_drafters_config(hub, repo, present.sha)
    ):
        shown = ", ".join(names[:_FILES_SHOWN]) + ", ..." * (len(names) > _FILES_SHOWN)
        raise UserError(
            f"{repo} holds something other than a drafter ({shown}), so it is left alone. Name a new or empty "
            "repository."
        )


def _has_drafters_config(hub: HfApi, repo: str, commit: str | None) -> bool:
    with TemporaryDirectory() as cache:
        config = Path(hub.hf_hub_download(repo, CONFIG, revision=commit, cache_dir=cache))
        try:
            read_shape(str(config.parent))
        except UserError:
            return False
    return True


@contextmanager
def _explaining(endpoint: str, repo: str, token: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (httpx2.HTTPError, OSError, ValueError, RuntimeError) as error:
        # The client wraps the failure of a large file's upload.
        cause = (error.__cause__ or error) if isinstance(error, RuntimeError) else error
        said = redact(
            " ".join((getattr(cause, "server_message", None) or str(cause)).split()), [token]
        )
        said = said.rstrip(".")[:300] or reason(cause)
        status = cause.response.status_code if isinstance(cause, HfHubHTTPError) else None
        if status == 401:
            raise UserError(f"The Hub at {endpoint} refused the token: {said}. {_LOG_IN}") from None
        if status == 403:
            raise UserError(
                f"The token may not write to {repo}: {said}. Check the owner's name. {_LOG_IN}"
            ) from None
        if isinstance(cause, httpx2.TransportError | ConnectionError):
            remedy = "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, then run the same command."
            raise UserError(f"The Hub at {endpoint} cannot be reached: {said}. {remedy}") from None
        raise UserError(
            f"The upload to {repo} failed{f' with HTTP status {status}' if status else ''}: {said}."
        ) from None
