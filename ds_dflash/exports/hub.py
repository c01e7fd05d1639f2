"""Uploading an export to a repository of the Hugging Face Hub, in one commit."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2
from huggingface_hub import CommitOperationAdd, HfApi, ModelInfo, get_token
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from ds_dflash import migrations
from ds_dflash.errors import UserError, explained, hiding_url_passwords, reason
from ds_dflash.exports.by_depth import PLOT
from ds_dflash.exports.card import rewrite_old_card, with_download_command
from ds_dflash.exports.files import (
    CARD,
    CONFIG,
    WEIGHTS,
    check_export_folder,
    digest,
    read_shape,
    read_weights,
)
from ds_dflash.redaction import redact
from ds_dflash.terminal import show

_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."
_EXPORT_AGAIN = "`ds-dflash export OUTPUT_DIR/checkpoints/step-N --out FOLDER` writes a new card."
_FILES_SHOWN = 5


def upload_export(folder: Path, repo: str, public: bool) -> str:
    """Upload an export, and return the repository's URL.

    No file in the repository changes until all checks have passed.
    """
    with explained("REPO must be OWNER/NAME or NAME", ValueError):
        validate_repo_id(repo)
    digests = _check_export(folder)
    card = _publishable_card(folder, digests)
    names = [WEIGHTS, CONFIG]
    if PLOT in digests and PLOT in card:
        if not (folder / PLOT).is_file():
            raise UserError(f"The card shows {folder / PLOT}, which is missing. {_EXPORT_AGAIN}")
        names.append(PLOT)
    token = get_token()
    if not token:
        raise UserError(f"There is no token for the Hub. {_LOG_IN}")
    hub = HfApi(token=token)
    with _explaining_hub_errors(hub.endpoint, repo, token), hiding_url_passwords():
        user = hub.whoami()["name"]
        repo = repo if "/" in repo else f"{user}/{repo}"
        try:
            info = hub.model_info(repo)
        except RepositoryNotFoundError:
            hub.create_repo(repo, private=not public)
            # An organisation's rules, or a mirror, may not grant the visibility that was asked for.
            info = hub.model_info(repo)
        _check_visibility(repo, bool(info.private), public)
        _check_content(hub, repo, info)
        files = [CommitOperationAdd(name, folder / name) for name in names]
        files.append(CommitOperationAdd(CARD, with_download_command(card, repo).encode()))
        hub.create_commit(repo, files, commit_message="Upload the drafter", parent_commit=info.sha)
    return redact(f"{hub.endpoint}/{repo}")


def _check_export(folder: Path) -> dict[str, str]:
    """Refuse a folder that holds no whole export of ours, and return its text files' digests.

    Those are the hashes that the config and the card had when they were exported.
    """
    # ``read_weights`` would look for a name that is no folder on the Hub.
    if not folder.is_dir():
        raise UserError(f"'{folder}' is not a folder. Name an export, such as OUTPUT_DIR/drafter.")
    read_weights(str(folder))  # Only a check: it raises if the config or the weights are unusable.
    try:
        return check_export_folder(folder)
    except UserError:
        raise UserError(
            f"ds-dflash did not export the drafter in '{folder}'; upload it with `hf upload`."
        ) from None


def _publishable_card(folder: Path, digests: dict[str, str]) -> str:
    """Return the export's card, or a new one if it names local folders and was never edited."""
    path = folder / CARD
    with explained(f"Cannot read the card {path}", OSError, UnicodeError, remedy=_EXPORT_AGAIN):
        card = path.read_bytes().decode()
    line = migrations.line_with_local_path(card)
    if line is None:
        return card
    if digest(card.encode()) != digests[CARD]:
        raise UserError(
            f"{path} names a local folder in line {line}, and has been edited, so it is not "
            f"rewritten. Take out its local paths. Or: {_EXPORT_AGAIN}"
        )
    show(
        f"{path} is an earlier release's, and names local folders. The Hub gets a new card with "
        "its figures."
    )
    return rewrite_old_card(card, read_shape(str(folder)))


def _check_visibility(repo: str, is_private: bool, wants_public: bool) -> None:
    if not is_private and not wants_public:
        raise UserError(
            f"{repo} is public, so nothing was uploaded. Pass --public, or name another repository."
        )
    if is_private and wants_public:
        raise UserError(
            f"{repo} is private, and opening it would publish its history too, so nothing was "
            "uploaded. Make it public in its settings on the Hub, leave out --public, or name "
            "another repository."
        )


def _check_content(hub: HfApi, repo: str, info: ModelInfo) -> None:
    """Refuse a repository that is not empty and holds no drafter."""
    names = sorted({file.rfilename for file in info.siblings or ()} - {".gitattributes"})
    if not names:
        return
    if WEIGHTS in names and CONFIG in names and _has_drafter_config(hub, repo, info.sha):
        return
    files = ", ".join(names[:_FILES_SHOWN])
    if len(names) > _FILES_SHOWN:
        files += ", ..."
    raise UserError(
        f"{repo} holds something other than a drafter ({files}), so it is left alone. Name a new "
        "or empty repository."
    )


def _has_drafter_config(hub: HfApi, repo: str, commit: str | None) -> bool:
    with TemporaryDirectory() as cache:
        config = Path(hub.hf_hub_download(repo, CONFIG, revision=commit, cache_dir=cache))
        try:
            read_shape(str(config.parent))
        except UserError:
            return False
    return True


@contextmanager
def _explaining_hub_errors(endpoint: str, repo: str, token: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (httpx2.HTTPError, OSError, ValueError, RuntimeError) as error:
        # The client wraps the failure of a large file's upload in a RuntimeError.
        cause = (error.__cause__ or error) if isinstance(error, RuntimeError) else error
        raise UserError(_describe_failure(cause, endpoint, repo, token)) from None


def _describe_failure(error: BaseException, endpoint: str, repo: str, token: str) -> str:
    message = getattr(error, "server_message", None) or str(error)
    one_line = redact(" ".join(message.split()), [token])
    detail = one_line.rstrip(".")[:300] or reason(error)
    status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
    if status == 401:
        return f"The Hub at {endpoint} refused the token: {detail}. {_LOG_IN}"
    if status == 403:
        return f"The token may not write to {repo}: {detail}. Check the owner's name. {_LOG_IN}"
    if isinstance(error, httpx2.TransportError | ConnectionError):
        remedy = "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, then run the same command."
        return f"The Hub at {endpoint} cannot be reached: {detail}. {remedy}"
    if status:
        return f"The upload to {repo} failed with HTTP status {status}: {detail}."
    return f"The upload to {repo} failed: {detail}."
