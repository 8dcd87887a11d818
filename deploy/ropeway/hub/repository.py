"""One repository on the hub, and the hub library's cache of it. Each failure becomes one line that names its cause."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

import click
from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)

from ropeway.cli.terminal.progress import downloading

_ASK_SECONDS = 3.0  # The longest that one question to a silent hub delays a cached model.


class Repository:
    """Files are fetched by name, since some mirrors serve no listings."""

    def __init__(self, model: str, revision: str) -> None:
        self.model = model
        self.revision = revision

    def at(self, commit: str) -> "Repository":
        return Repository(self.model, commit)

    def cached_folder(self) -> Path | None:
        with self._explained("config.json"):
            config = try_to_load_from_cache(self.model, "config.json", revision=self.revision)
            if isinstance(config, str):
                return Path(config).parent
        return None

    def is_unknown(self, name: str) -> bool:
        """Whether the cache has neither the file nor a record that the repository lacks it."""
        return try_to_load_from_cache(self.model, name, revision=self.revision) is None

    def commit_with(self, name: str) -> str | None:
        """Return the revision's commit, or None if it lacks the file. It asks once, where a download would retry."""
        with self._explained(name):
            url = hf_hub_url(self.model, name, revision=self.revision)
            if commit := get_hf_file_metadata(url, timeout=_ASK_SECONDS).commit_hash:
                return commit
            raise ConnectionError("the answer names no commit, so it did not come from a hub")
        return None

    def fetch(self, name: str) -> Path | None:
        """Return the file, from the cache if it is there, or None if the repository lacks it."""
        with self._explained(name), downloading(name) as bar:
            return Path(hf_hub_download(self.model, name, revision=self.revision, tqdm_class=bar))
        return None

    def tensor_formats(self, name: str) -> dict[str, str]:
        """Return the format of each tensor in a safetensors file, if there is one. Only its header is fetched."""
        with self._explained(name):
            header = HfApi().parse_safetensors_file_metadata(self.model, name, revision=self.revision)
            return {tensor: entry.dtype for tensor, entry in header.tensors.items()}
        return {}

    def no_such_model(self) -> str:
        return f"{self.model} is not a folder, and no model of that name could be found on the hub"

    @contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        """End the block quietly if the repository lacks the file. A hub in trouble must not pass for that."""
        try:
            yield
        except Exception as error:  # The library lets through the errors of its HTTP client and of its Rust code.
            cause = (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error
            if not _means_no_such_file(cause, name):
                raise click.ClickException(self._explanation(cause, name)) from None

    def _explanation(self, error: BaseException, name: str) -> str:
        if isinstance(error, errors.GatedRepoError):
            return f"{self.model} is gated: accept its terms on the hub, and set HF_TOKEN"
        if isinstance(error, errors.RepositoryNotFoundError):
            return f"{self.no_such_model()}; a private one needs HF_TOKEN"
        if isinstance(error, errors.HFValidationError):
            return self.no_such_model()
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self.model} has no revision {self.revision}"
        return f"cannot download {name} of {self.model}: {_reason(error)}"


def _means_no_such_file(error: BaseException, name: str) -> bool:
    """A mirror may give a bare status, and one that hides its listings may give 401 or 403 for a file that it lacks."""
    if not isinstance(error, errors.HfHubHTTPError):
        return False
    statuses = [HTTPStatus.NOT_FOUND]
    # config.json comes first, so after it the repository is known to be readable. A GET follows a HEAD that succeeded.
    if name != "config.json" and error.response.request.method == "HEAD":
        statuses += [HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN]
    is_bare = type(error) is errors.HfHubHTTPError
    return isinstance(error, errors.EntryNotFoundError) or (is_bare and error.response.status_code in statuses)


def _reason(error: BaseException) -> str:
    """An HTTP error's own text is left out, since it may hold a signed URL."""
    text = str(error).partition("\n")[0] or type(error).__name__
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        advice = "; check HF_TOKEN" if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN) else ""
        return f"the hub answered {status} {error.response.reason_phrase}{advice}"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or os.strerror(errno.ENOSPC) in str(error):
        return f"the disk that holds {constants.HF_HUB_CACHE} is full; make room, or move the cache with HF_HOME"
    # The library's HTTP client is one package or another, by version, and each has a class of this name.
    if isinstance(error, ConnectionError) or any(kind.__name__ == "TransportError" for kind in type(error).__mro__):
        return f"the hub cannot be reached ({text})"
    return text
