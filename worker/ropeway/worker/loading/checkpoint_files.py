"""Says which files of a folder hold a model's weights. It needs no torch, so a download can follow the same rules."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ropeway.kernels.errors import UnsupportedError
from ropeway.worker.loading.json_file import read_json

WHOLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
MODELOPT_CONFIG = "hf_quant_config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
SHARDS_AND_WHOLE = (
    f"%s has both shards and {WHOLE}. Serving the shards, though transformers would load {WHOLE}; remove the stale one"
)


def weight_map(folder: Path) -> dict[str, str]:
    """Return the shard of each tensor, according to the folder's index."""
    shards = read_json(folder / INDEX).get("weight_map")
    if not shards or not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise UnsupportedError(f"{folder / INDEX} has no weight_map from the names of tensors to the names of files")
    return shards


def has_every_shard(folder: Path) -> bool:
    return (folder / INDEX).exists() and all((folder / shard).exists() for shard in set(weight_map(folder).values()))


def has_weights(folder: Path) -> bool:
    return (folder / WHOLE).exists() or has_every_shard(folder)


def weight_files(folder: Path) -> list[str]:
    """Return the names of the files that may hold the weights."""
    return sorted({WHOLE, *(weight_map(folder).values() if (folder / INDEX).exists() else ())})


def tensor_formats(folder: Path) -> Iterator[tuple[str, str]]:
    """Yield each stored tensor's name and format, such as BF16. The loader will name any file that cannot be read."""
    for file in weight_files(folder):
        with suppress(OSError, SafetensorError), safe_open(folder / file, framework="numpy") as tensors:
            names = tensors.keys()
            yield from ((name, tensors.get_slice(name).get_dtype()) for name in names)
