"""One repository on the hub, and the hub library's cache of it. Each failure becomes one line that names its cause."""

import errno
import glob
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path

import click
from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_cached_repo_tree,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
    try_to_load_from_cache,
)

from ropeway.cli.terminal.progress import downloading

_ASK_SECONDS = 3.0  # The longest that one question to a silent hub delays a cached model.


@dataclass(frozen=True)
class Repository:
    """One revision of a model's repository, or of an adapter's."""

    model: str
    revision: str
    config: str  # The file that every such repository has. It is fetched first, and so gives the commit.
    retries: bool = True  # Without them a hub in trouble fails at once, so that a cached copy can start.

    def at(self, commit: str, retries: bool = True) -> "Repository":
        return replace(self, revision=commit, retries=retries and self.retries)

    def cached_folder(self) -> Path | None:
        with self._explained(self.config):
            config = try_to_load_from_cache(self.model, self.config, revision=self.revision)
            if isinstance(config, str):
                return Path(config).parent
        return None

    def uncached(self, names: Iterable[str]) -> list[str]:
        """Return the files that the cache lacks, except those that it knows the repository to lack too."""
        with suppress(errors.CachedRepoTreeNotFoundError):
            listed = {file.path for file in get_cached_repo_tree(self.model, revision=self.revision)}
            names = [name for name in names if name in listed]
        return [name for name in names if try_to_load_from_cache(self.model, name, revision=self.revision) is None]

    def download(self, names: Iterable[str]) -> None:
        """Bring into the cache those of the files that the repository has."""
        wanted = self.uncached(names)
        if wanted and self.retries:
            what = wanted[0] if len(wanted) == 1 else self.model
            patterns = [self.config, *map(glob.escape, wanted)]  # The library warns if nothing matches.
            with downloading(what) as bar, _exiting_on_interrupt(), suppress(Exception):
                snapshot_download(self.model, revision=self.revision, allow_patterns=patterns, tqdm_class=bar)
        # A mirror that serves no listing leaves every file for this. After a failure, it names the file and the cause.
        for name in self.uncached(wanted):
            self.fetch(name)

    def commit_with(self, name: str) -> str | None:
        """Return the revision's commit, or None if it lacks the file. It asks once, where a download would retry."""
        with self._explained(name):
            url = hf_hub_url(self.model, name, revision=self.revision)
            if commit := get_hf_file_metadata(url, timeout=_ASK_SECONDS).commit_hash:
                return commit
            raise ConnectionError("the answer names no commit, so it did not come from a hub")
        return None

    def fetch(self, name: str) -> Path | None:
        """Return one file, from the cache if it is there, or None if the repository lacks it."""
        if not self.retries and not self.commit_with(name):
            return None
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


@contextmanager
def _exiting_on_interrupt() -> Iterator[None]:
    """Make Ctrl-C end the process. A KeyboardInterrupt would wait for the library's threads to finish their files."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, lambda number, _: os._exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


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
