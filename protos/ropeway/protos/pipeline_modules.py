"""Internal: the modules that follow a model in sentence-transformers' modules.json, as their folders describe them."""

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn, Self

from ropeway.protos.errors import StartupError

MODULES = "modules.json"
# Each mode has the flag that older folders set for it. Such modes are joined in this order.
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_KNOWN = ("Transformer", "Pooling", "Dense", "LayerNorm", "Normalize", "Dropout", "LogitScore")
_KINDS = {bool: "true or false", str: "a string", dict: "an object", list: "a list"}


@dataclass(frozen=True)
class JsonFile:
    """An object in a JSON file, whose faults are reported under the file's name. A null is a key left out."""

    name: str
    values: dict[str, Any]

    @classmethod
    def read(cls, folder: Path, name: str, *, optional: bool = False) -> Self:
        values = {} if optional and not (folder / name).exists() else _parse(folder / name, dict)
        return cls(name, values)

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        value = self.values.get(key)
        if value is not None and type(value) is not kind:
            self.refuse(key, _KINDS[kind])
        return default if value is None else value

    def size(self, key: str, default: int | None = None, minimum: int = 1) -> int:
        value: Any = default if self.values.get(key) is None else self.values[key]
        if type(value) not in (int, float) or value < minimum or value % 1:
            self.refuse(key, f"a whole number of at least {minimum}")
        return int(value)

    def optional_size(self, key: str, minimum: int = 1) -> int | None:
        return None if self.values.get(key) is None else self.size(key, minimum=minimum)

    def within(self, key: str) -> Self:
        return type(self)(f"{self.name}: {key}", self.get(key, dict, {}))

    def require(self, key: str, *supported: Any) -> None:
        if self.values.get(key) not in (None, *supported):
            self.refuse(key, " or ".join(map(json.dumps, supported)) or "left out")

    def allow_only(self, *keys: str) -> None:
        for key in self.values.keys() - keys:
            self.require(key)

    def activation(self, key: str, default: str, supported: tuple[str, ...]) -> str:
        """Return the name, in lower case, of one of torch's activation classes."""
        path = self.get(key, str, f"torch.nn.{default}")
        name: str = path.rpartition(".")[2]
        if not path.startswith("torch.") or name not in supported:
            self.refuse(key, f"torch's {' or '.join(supported)}")
        return name.lower()

    def refuse(self, key: str, wanted: str) -> NoReturn:
        raise StartupError(f"{self.name}: {key} is {json.dumps(self.values.get(key))}, but must be {wanted}")


@dataclass(frozen=True)
class Module:
    kind: str  # The name of its class.
    path: str  # Of its folder, within the model's.

    @property
    def has_weights(self) -> bool:
        return self.kind in ("Dense", "LayerNorm")

    def file(self, name: str) -> str:
        return str(PurePosixPath(self.path, name))

    def config(self, folder: Path) -> JsonFile:
        return JsonFile.read(folder, self.file("config.json"), optional=self.kind == "Normalize")


@dataclass(frozen=True)
class Dense:
    path: str
    inputs: int
    outputs: int
    bias: bool
    activation: str  # identity, tanh, relu, gelu, silu or sigmoid
    residual: bool  # Whether the input is added, through a matrix of its own if the widths differ.

    def description(self) -> str:
        return f"dense {self.outputs} {self.activation}" + " residual" * self.residual


@dataclass(frozen=True)
class LayerNorm:
    path: str
    width: int

    def description(self) -> str:
        return "layer norm"


@dataclass(frozen=True)
class Normalize:
    """Divides a vector by its length."""

    def description(self) -> str:
        return "normalize"


Step = Dense | LayerNorm | Normalize


def read_modules(folder: Path) -> list[Module]:
    """Return the modules that change a result, or none if the folder has no modules.json."""
    if not (folder / MODULES).exists():
        return []
    modules = []
    for values in _parse(folder / MODULES, list):
        entry = JsonFile(MODULES, values if isinstance(values, dict) else {})
        class_path, path = entry.get("type", str, ""), entry.get("path", str, "")
        kind = class_path.rpartition(".")[2]
        if not class_path.startswith("sentence_transformers.") or kind not in _KNOWN:
            entry.refuse("type", f"one of sentence-transformers' {', '.join(_KNOWN)}. A model's own code is never run")
        if path.startswith("/") or ".." in PurePosixPath(path).parts:
            entry.refuse("path", "within the model's folder")
        if kind == "Transformer" and PurePosixPath(path).parts:
            entry.refuse("path", '"". Load the model with sentence-transformers, and save it again')
        if kind != "Dropout":
            modules.append(Module(kind, path))
    if not modules or modules[0].kind != "Transformer":
        raise StartupError(f"{MODULES} must begin with a Transformer")
    return modules


def pooling_modes(config: JsonFile) -> tuple[str, ...]:
    given = config.values.get("pooling_mode")
    if given is None:
        return tuple(mode for mode, flag in _POOLING_FLAGS.items() if config.values.get(flag)) or ("mean",)
    modes = given if isinstance(given, list) and given else [given]
    if any(mode not in list(_POOLING_FLAGS) for mode in modes):
        config.refuse("pooling_mode", f"among {', '.join(_POOLING_FLAGS)}")
    return tuple(modes)


def read_step(folder: Path, module: Module, *, gives_scores: bool) -> Step:
    """Read a module that follows the pooling. Only a cross-encoder's last one `gives_scores`."""
    if module.kind not in ("Dense", "LayerNorm", "Normalize"):
        raise StartupError(f"{MODULES} has a {module.kind} after its Pooling, which is not supported")
    config = module.config(folder)
    config.require("module_input_name", "sentence_embedding")
    config.require("module_output_name", "scores" if gives_scores else "sentence_embedding")
    if module.kind == "Normalize":
        return Normalize()
    if module.kind == "LayerNorm":
        return LayerNorm(module.path, config.size("dimension"))
    activations = "Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid"
    return Dense(
        module.path,
        inputs=config.size("in_features"),
        outputs=config.size("out_features"),
        bias=config.get("bias", bool, True),
        activation=config.activation("activation_function", "Tanh", activations),
        residual=config.get("use_residual", bool, False),
    )


def width_after(steps: tuple[Step, ...], width: int) -> int:
    for step in steps:
        if isinstance(step, Normalize):
            continue
        inputs = step.inputs if isinstance(step, Dense) else step.width
        if inputs != width:
            raise StartupError(f"{step.path} takes {inputs} dimensions, but the module before it gives {width}")
        if isinstance(step, Dense):
            width = step.outputs
    return width


def _parse(path: Path, kind: type) -> Any:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    if not isinstance(value, kind):
        raise StartupError(f"cannot read {path}: it must hold {_KINDS[kind]}")
    return value
