"""Turns MODEL, which is a folder or a hub id, into a folder. Routers and workers only ever read folders."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ropeway.kernels.errors import UnsupportedError
from ropeway.protos.adapter_text import TEXT_FILES
from ropeway.protos.errors import StartupError
from ropeway.protos.image_processor import PROCESSOR_FILES, PROCESSOR_TEMPLATE
from ropeway.protos.pipeline import MODEL_SETTINGS, TRANSFORMER_SETTINGS, read_pipeline
from ropeway.protos.pipeline_modules import MODULES, read_modules
from ropeway.worker.adapters.sources import from_flags
from ropeway.worker.loading.checkpoint_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    INDEX,
    MODELOPT_CONFIG,
    SHARDS_AND_WHOLE,
    WHOLE,
    has_every_shard,
    has_weights,
    weight_files,
    weight_map,
)
from ropeway.worker.loading.json_file import read_json
from ropeway.worker.settings import WorkerSettings

if TYPE_CHECKING:
    from ropeway.hub.repository import Repository

_log = logging.getLogger(__name__)
_CONFIG = "config.json"
_TOKENIZER = "tokenizer.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_OPTIONAL_CONFIGS = (MODULES, MODELOPT_CONFIG)
_OPTIONAL_TEXT = (
    *("generation_config.json", _TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/default.jinja", "additional_chat_templates/tool_use.jinja"),
)
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")


@dataclass(frozen=True)
class _Needs:
    """The parts of a model that a process reads, besides config.json."""

    text: bool
    weights: bool

    @property
    def optional_files(self) -> tuple[str, ...]:
        return (*_OPTIONAL_CONFIGS, *_OPTIONAL_TEXT) if self.text else _OPTIONAL_CONFIGS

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
    except (UnsupportedError, StartupError) as error:
        raise click.ClickException(str(error)) from None


def is_hub_id(model: str) -> bool:
    return not os.path.exists(os.path.expanduser(model))


def with_draft_folder(settings: WorkerSettings) -> WorkerSettings:
    """Replace --draft-model by its folder. One that would not be used is not fetched, and the worker refuses it."""
    if not settings.draft_model or settings.conflict():
        return settings
    folder = model_folder(settings.draft_model, text=True, weights=not settings.random_weights)
    return replace(settings, draft_model=str(folder))


def adapter_folder(source: str) -> Path:
    """Return the folder of an adapter that is given as a folder or a hub id."""
    path = Path(source).expanduser()
    if path.name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) and path.is_file():
        return path.parent
    if path.is_dir():
        return path
    from ropeway.hub.repository import Repository

    repository = Repository(source, "main", ADAPTER_CONFIG)
    config = repository.fetch(ADAPTER_CONFIG)
    if config is None:
        raise click.ClickException(f"{repository.no_such_model()}, or it has no {ADAPTER_CONFIG}")
    folder = config.parent
    if (folder / ADAPTER_WEIGHTS).exists():
        cached = repository.at(folder.name, retries=False)
        try:
            cached.download(TEXT_FILES)
        except click.ClickException as error:
            _warn_of_cached_copy(cached, TEXT_FILES, error)
        return folder
    pinned = repository.at(folder.name)
    pinned.download(TEXT_FILES)
    pinned.download([ADAPTER_WEIGHTS])  # They come last, so that a download that was cut short never looks whole.
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise click.ClickException(f"{source} has no {ADAPTER_WEIGHTS}")
    return folder


def with_adapter_folders(settings: WorkerSettings) -> WorkerSettings:
    """Replace each source in --lora by its folder, so that every worker gets the same files."""
    try:
        sources = from_flags(settings.lora)
    except UnsupportedError as error:
        raise click.ClickException(str(error)) from None
    return replace(settings, lora=tuple(f"{name}={adapter_folder(source)}" for name, source in sources.items()))


def _from_hub(model: str, revision: str, needs: _Needs) -> Path:
    """Return the folder of a hub's model. Nothing that happens at the hub stops a model that is cached whole."""
    from ropeway.hub.repository import Repository

    repository = Repository(model, revision, _CONFIG)
    cached = repository.cached_folder()
    if cached is None or not needs.are_met_by(cached):
        return _download(repository, needs)
    try:
        return _update(repository, needs, cached)
    except (click.ClickException, UnsupportedError, StartupError) as error:
        _check_pipeline_is_cached(repository.at(cached.name), cached, error)
        _warn_of_cached_copy(repository.at(cached.name), needs.optional_files, error)
        return cached


def _update(repository: "Repository", needs: _Needs, cached: Path) -> Path:
    """Return the folder of the revision's present commit, which may be the cached one."""
    commit = cached.name if repository.revision == cached.name else repository.commit_with(_CONFIG)
    if commit is None:
        raise click.ClickException(repository.no_such_model())
    pinned = repository.at(commit, retries=False)
    if commit == cached.name:
        pinned.download(needs.optional_files)  # Another program may have cached only some of them.
        _download_pipeline(pinned, cached)
        _download_processor(pinned, cached)
        if needs.weights:
            _download_module_weights(pinned, cached)
        return cached
    folder = _download(pinned, needs)
    # A fetch points the cache's revision at the new commit, so it waits until that has all that the old one has.
    if _Needs(text=(cached / _TOKENIZER).exists(), weights=has_weights(cached)).are_met_by(folder):
        repository.fetch(_CONFIG)
    return folder


def _check_pipeline_is_cached(cached: "Repository", folder: Path, error: Exception) -> None:
    """transformers caches an embedding model without the files that say how it pools, and a guess would be wrong."""
    names = [MODULES, MODEL_SETTINGS, TRANSFORMER_SETTINGS[0]] if read_modules(folder) else [MODULES]
    if (lacking := cached.uncached(names)) and read_pipeline(folder):
        raise click.ClickException(f"the cached copy of {cached.model} lacks {lacking[0]}: {error}")


def _warn_of_cached_copy(cached: "Repository", optional_files: Iterable[str], error: Exception) -> None:
    lacking = cached.uncached(optional_files)
    caveat = f", as if it had no {' or '.join(lacking)}" if lacking else ""
    _log.warning("Using the cached copy of %s at commit %s%s: %s", cached.model, cached.revision, caveat, error)


def _download(repository: "Repository", needs: _Needs) -> Path:
    """Download config.json, and then the other files from the same commit."""
    from ropeway.worker.models.config import read_config
    from ropeway.worker.models.pooling_config import read_pooling_config

    config = repository.fetch(_CONFIG)
    if config is None:
        _refuse_another_kind(repository)
        raise click.ClickException(f"{repository.no_such_model()}, or it has no {_CONFIG}")
    folder = config.parent
    pinned = repository.at(folder.name)
    pinned.download(_OPTIONAL_CONFIGS)
    _download_pipeline(pinned, folder)
    _download_processor(pinned, folder)
    # These refuse a model that cannot be served.
    if needs.weights and not read_pooling_config(folder, _tensor_formats(pinned, folder)):
        read_config(folder, _tensor_formats(pinned, folder))
    if needs.text:
        pinned.download(_OPTIONAL_TEXT)
        pinned.download([_TOKENIZER])  # It comes last, so that a download that was cut short never looks whole.
        if not (folder / _TOKENIZER).exists():
            raise click.ClickException(
                f"{pinned.model} has no {_TOKENIZER}, which transformers' save_pretrained writes"
            )
    if needs.weights:
        _download_module_weights(pinned, folder)
        _download_weights(pinned, folder)
    return folder


def _download_pipeline(repository: "Repository", folder: Path) -> None:
    """Download the rest of what `read_pipeline` reads, once any modules.json is there."""
    if modules := read_modules(folder):
        repository.download([MODEL_SETTINGS, *(module.file(_CONFIG) for module in modules[1:])])
        for name in TRANSFORMER_SETTINGS:
            repository.download([name])
            if (folder / name).exists():
                break
    if read_pipeline(folder):
        repository.download([_TOKENIZER_CONFIG])  # It may have the length limit, which a worker needs too.


def _download_processor(repository: "Repository", folder: Path) -> None:
    """Download the settings for images, and the chat template that older processors keep beside them."""
    if "vision_config" in read_json(folder / _CONFIG):
        repository.download([*PROCESSOR_FILES, PROCESSOR_TEMPLATE])


def _download_module_weights(repository: "Repository", folder: Path) -> None:
    modules = [module for module in read_modules(folder) if module.has_weights]
    repository.download([module.file(WHOLE) for module in modules])
    for module in modules:
        if not has_weights(folder / module.path):
            raise _lacks_module_weights(repository.model, module.file(WHOLE))


def _tensor_formats(repository: "Repository", folder: Path) -> Iterator[tuple[str, str]]:
    repository.download([INDEX])
    for file in filter(repository.commit_with, weight_files(folder)):
        yield from repository.tensor_formats(file).items()


def _download_weights(repository: "Repository", folder: Path) -> None:
    """Download the shards, or the whole file if any shard is missing."""
    repository.download([INDEX])
    shards = sorted(set(weight_map(folder).values())) if (folder / INDEX).exists() else []
    repository.download(shards)
    if has_every_shard(folder):
        with suppress(click.ClickException):  # Only a warning depends on the answer.
            if WHOLE not in shards and repository.commit_with(WHOLE):
                _log.warning(SHARDS_AND_WHOLE, repository.model)
        return
    repository.download([WHOLE])
    if (folder / WHOLE).exists():
        return
    _refuse_another_kind(repository)
    if any(map(repository.commit_with, _PICKLES)):
        raise _is_pickled(repository.model)
    missing = next((shard for shard in shards if not (folder / shard).exists()), WHOLE)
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


def _lacks_module_weights(model: str, file: str) -> click.ClickException:
    return click.ClickException(
        f"{model} has no {file}, and a pickle is never read. Load the model with sentence-transformers, and save it"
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
