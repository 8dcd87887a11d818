"""From MODEL, a folder or a hub id, to a folder. Routers and workers only ever read folders."""

import json
import logging
from pathlib import Path

import click

from ropeway.cli.progress import downloading

_log = logging.getLogger(__name__)
_TEXT_FILES = ("generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")


def model_folder(model: str, *, text: bool, weights: bool) -> Path:
    if (path := Path(model).expanduser()).is_dir():
        return path
    if path.name == "config.json" and path.is_file():
        return path.parent
    hub = _Repository(model)
    if text:
        hub.require("tokenizer.json")
        for name in _TEXT_FILES:
            hub.fetch(name, missed=True)
    if weights and (index := hub.fetch("model.safetensors.index.json")):
        for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values())):
            hub.require(shard)
    elif weights:
        hub.require("model.safetensors")
    return hub.folder


class _Repository:
    """Files are fetched by name, since some mirrors serve no listings, and all from the commit that config.json had."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._revision: str | None = None
        if (config := self.fetch("config.json")) is None:
            raise click.ClickException(f"{model} is not a folder, and no model of that name could be found on the hub")
        self.folder, self._revision = config.parent, config.parent.name

    def require(self, name: str) -> None:
        if self.fetch(name) is None:
            raise click.ClickException(f"{self._model} has no {name}, or the hub cannot be reached")

    def fetch(self, name: str, missed: bool = False) -> Path | None:
        """None if there is no such file. If it would be `missed`, not being able to tell earns a warning."""
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        try:
            with downloading(name) as bar:
                return Path(hf_hub_download(self._model, name, revision=self._revision, tqdm_class=bar))
        except errors.GatedRepoError:
            raise click.ClickException(
                f"{self._model} is gated: accept its terms on the hub, and set HF_TOKEN"
            ) from None
        except (errors.EntryNotFoundError, errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            cause = error.__cause__
            unasked = isinstance(error, errors.LocalEntryNotFoundError) and not isinstance(cause, errors.HfHubHTTPError)
            if missed and unasked and try_to_load_from_cache(self._model, name, revision=self._revision) is None:
                _log.warning("The hub is out of reach, so going on as if %s had no %s", self._model, name)
            if not isinstance(cause, errors.HfHubHTTPError) or cause.response.status_code in (401, 403, 404):
                return None
            failure: BaseException = cause  # A hub in trouble must not pass for a model without the file.
        except OSError as error:
            failure = error
        raise click.ClickException(f"cannot download {name} of {self._model}: {str(failure).splitlines()[0]}")
