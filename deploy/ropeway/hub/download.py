"""From MODEL, a folder or a hub id, to a folder. Routers and workers only ever read folders."""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ropeway.kernels.errors import UnsupportedError
from ropeway.protos.adapter_text import TEXT_FILES
from ropeway.worker.adapters.sources import from_flags
from ropeway.worker.loading.checkpoint_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    INDEX,
    SHARDS_AND_WHOLE,
    WHOLE,
    has_weights,
    weight_files,
    weight_map,
)
from ropeway.worker.loading.json_file import read_json
from ropeway.worker.settings import WorkerSettings

if TYPE_CHECKING:
    from ropeway.hub.repository import Repository

_log = logging.getLogger(__name__)
_CONFIG, _TOKENIZER = "config.json", "tokenizer.json"
_OPTIONAL_TEXT = (
    *("generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/default.jinja", "additional_chat_templates/tool_use.jinja"),
)
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")


@dataclass(frozen=True)
class _Needs:
    text: bool
    weights: bool

    def are_met_by(self, folder: Path) -> bool:
        has_text = not self.text or (folder / _TOKENIZER).exists()
        return has_text and (not self.weights or has_weights(folder))


def model_folder(model: str, *, text: bool, weights: bool, revision: str | None = None) -> Path:
    path = Path(model).expanduser()
    if path.name == _CONFIG and path.is_file():
        path = path.parent
    names = [path.name, *(each.name for each in path.glob("*"))] if os.path.exists(path) else []
    if _CONFIG not in names and any(name.lower().endswith(".gguf") for name in names):
        raise _is_gguf(model)
    try:
        if not path.is_dir():
            return _from_hub(model, revision or "main", _Needs(text, weights))
        if revision:
            raise click.ClickException(f"--revision is for a model on the hub, but {model} is a folder")
        if _CONFIG not in names and "snapshots" in names:
            raise _is_the_hubs_cache(model, path)
        if weights and not has_weights(path) and any(name in names for name in _PICKLES):
            raise _is_pickled(model)
        if (path / ADAPTER_CONFIG).exists():
            if not (path / _CONFIG).exists() or (weights and not has_weights(path)):
                raise _is_an_adapter(model, path / ADAPTER_CONFIG)
            _log.warning("%s also holds a PEFT adapter, which is not applied", model)
        return path
    except UnsupportedError as error:
        raise click.ClickException(str(error)) from None


def with_draft_folder(settings: WorkerSettings) -> WorkerSettings:
    """Replace --draft-model by its folder. One that would not be used is not fetched, and the worker refuses it."""
    if not settings.draft_model or settings.conflict():
        return settings
    folder = model_folder(settings.draft_model, text=True, weights=not settings.random_weights)
    return replace(settings, draft_model=str(folder))


def adapter_folder(source: str) -> Path:
    """From an adapter's folder or hub id to its folder."""
    path = Path(source).expanduser()
    if path.name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) and path.is_file():
        return path.parent
    if path.is_dir():
        return path
    from ropeway.hub.repository import Repository

    repository = Repository(source, "main")
    config = repository.fetch(ADAPTER_CONFIG)
    if config is None:
        raise click.ClickException(f"{repository.no_such_model()}, or it has no {ADAPTER_CONFIG}")
    pinned = repository.at(config.parent.name)
    if (config.parent / ADAPTER_WEIGHTS).exists():
        _complete_adapter_text(pinned, config.parent)
        return config.parent
    for name in TEXT_FILES:
        pinned.fetch(name)
    if not pinned.fetch(ADAPTER_WEIGHTS):  # They come last, so that a download that was cut short never looks whole.
        raise click.ClickException(f"{source} has no {ADAPTER_WEIGHTS}")
    return config.parent


def _complete_adapter_text(repository: "Repository", folder: Path) -> None:
    """Ask about the files of which the cache knows nothing. Nothing that happens at the hub stops a cached adapter."""
    unknown = [name for name in TEXT_FILES if repository.is_unknown(name)]
    try:
        for name in filter(repository.commit_with, unknown):
            repository.fetch(name)
    except click.ClickException as error:
        lacking = " or ".join(name for name in unknown if not (folder / name).exists())
        _log.warning("Using the cached copy of %s, as if it had no %s: %s", repository.model, lacking, error)


def with_adapter_folders(settings: WorkerSettings) -> WorkerSettings:
    """Replace each source in --lora by its folder, so that every worker gets the same files."""
    try:
        sources = from_flags(settings.lora)
    except UnsupportedError as error:
        raise click.ClickException(str(error)) from None
    return replace(settings, lora=tuple(f"{name}={adapter_folder(source)}" for name, source in sources.items()))


def _from_hub(model: str, revision: str, needs: _Needs) -> Path:
    """Nothing that happens at the hub stops a model that is cached."""
    from ropeway.hub.repository import Repository

    repository = Repository(model, revision)
    cached = repository.cached_folder()
    if cached is None or not needs.are_met_by(cached):
        return _download(repository, needs)
    unknown = [name for name in _OPTIONAL_TEXT if needs.text and repository.is_unknown(name)]
    try:
        return _update(repository, needs, cached, unknown)
    except (click.ClickException, UnsupportedError) as error:
        lacking = [name for name in unknown if not (cached / name).exists()]
        caveat = f", as if it had no {' or '.join(lacking)}" if lacking else ""
        _log.warning("Using the cached copy of %s at commit %s%s: %s", model, cached.name, caveat, error)
        return cached


def _update(repository: "Repository", needs: _Needs, cached: Path, unknown: list[str]) -> Path:
    """Follow the revision to its present commit, or else ask about the files of which the cache knows nothing."""
    commit = cached.name if repository.revision == cached.name else repository.commit_with(_CONFIG)
    if commit is None:
        raise click.ClickException(repository.no_such_model())
    pinned = repository.at(commit)
    if commit == cached.name:
        for name in filter(pinned.commit_with, unknown):
            pinned.fetch(name)
        return cached
    for name in (*_OPTIONAL_TEXT, _TOKENIZER, INDEX, WHOLE):
        pinned.commit_with(name)  # If the hub is in trouble, this fails at once, where a download would retry.
    folder = _download(pinned, needs)
    # This points the cache's revision at the new commit, so it waits until that has all that the old one has.
    if _Needs(text=(cached / _TOKENIZER).exists(), weights=has_weights(cached)).are_met_by(folder):
        repository.fetch(_CONFIG)
    return folder


def _download(repository: "Repository", needs: _Needs) -> Path:
    """Every file comes from the commit that config.json had."""
    from ropeway.worker.models.config import read_config

    config = repository.fetch(_CONFIG)
    if config is None:
        _refuse_another_kind(repository)
        raise click.ClickException(f"{repository.no_such_model()}, or it has no {_CONFIG}")
    pinned = repository.at(config.parent.name)
    if needs.weights:
        read_config(config.parent, _tensor_formats(pinned, config.parent))  # It refuses a model that cannot be served.
    if needs.text:
        for name in _OPTIONAL_TEXT:
            pinned.fetch(name)
        if not pinned.fetch(_TOKENIZER):  # It comes last, so that a download that was cut short never looks whole.
            raise click.ClickException(
                f"{pinned.model} has no {_TOKENIZER}, which transformers' save_pretrained writes"
            )
    if needs.weights:
        _download_weights(pinned)
    return config.parent


def _tensor_formats(repository: "Repository", folder: Path) -> Iterator[tuple[str, str]]:
    repository.fetch(INDEX)
    for file in filter(repository.commit_with, weight_files(folder)):
        yield from repository.tensor_formats(file).items()


def _download_weights(repository: "Repository") -> None:
    missing: str | None = WHOLE
    if index := repository.fetch(INDEX):
        shards = sorted(set(weight_map(index.parent).values()))
        missing = next((shard for shard in shards if not repository.fetch(shard)), None)
        with suppress(click.ClickException):  # Only a warning depends on the answer.
            if missing is None and WHOLE not in shards and repository.commit_with(WHOLE):
                _log.warning(SHARDS_AND_WHOLE, repository.model)
    if missing and not repository.fetch(WHOLE):
        _refuse_another_kind(repository)
        if any(map(repository.commit_with, _PICKLES)):
            raise _is_pickled(repository.model)
        raise click.ClickException(f"{repository.model} has no {missing}")


def _refuse_another_kind(repository: "Repository") -> None:
    if "gguf" in repository.model.lower():
        raise _is_gguf(repository.model)
    if config := repository.fetch(ADAPTER_CONFIG):
        raise _is_an_adapter(repository.model, config)


def _is_gguf(model: str) -> click.ClickException:
    return click.ClickException(
        f"{model}: GGUF is not supported. Use the model's safetensors with --quantize int4, or a GPTQ or AWQ checkpoint"
    )


def _is_pickled(model: str) -> click.ClickException:
    return click.ClickException(
        f"{model} has its weights in {_PICKLES[0]}, a pickle, and only safetensors are read. Convert them with "
        f"transformers: load the model and its tokenizer with from_pretrained, and save both with save_pretrained"
    )


def _is_the_hubs_cache(model: str, path: Path) -> click.ClickException:
    name = path.resolve().name.removeprefix("models--").replace("--", "/")
    main = path / "refs/main"
    snapshot = path / "snapshots" / (main.read_text().strip() if main.is_file() else "COMMIT")
    return click.ClickException(
        f"{model} is the hub's cache of a model, not a model's folder. Give {name}, or {snapshot}"
    )


def _is_an_adapter(model: str, config: Path) -> click.ClickException:
    base = read_json(config).get("base_model_name_or_path") or "another model"
    return click.ClickException(
        f"{model} is a PEFT adapter for {base}, not a whole model. Serve that model with --lora NAME={model}"
    )
