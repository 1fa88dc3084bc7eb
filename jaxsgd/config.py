"""The settings of a run: their defaults, their checks, and config files."""

import dataclasses
import importlib.util
import os
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict, FieldReference

from jaxsgd.errors import UsageError, check_choice, check_number, check_whole, first_line, unknown


def _key(default: Any, kind: type, meaning: str) -> Any:
    return dataclasses.field(default=default, metadata={"kind": kind, "meaning": meaning})


@dataclasses.dataclass(frozen=True)
class Settings:
    """A checked config. Keys of kind `object` take a Python object, or a call written as text."""

    dataset: Any = _key("digits", object, "a name, tfds:NAME, an image folder or an .npz file")
    data_dir: Any = _key(None, object, "where a named data set is read from, or downloaded to")
    partition: Any = _key("iid()", object, "how the examples are dealt to workers")
    augment: bool = _key(False, bool, "crop and flip training images at random")
    image_size: int | None = _key(None, int, "resize images to this height and width")
    model: Any = _key("mlp()", object, "its input shape and classes come from the data")
    workers: int = _key(8, int, "the number of replicas")
    clients: int | None = _key(None, int, "the population that a federated scheme samples from")
    devices: int | None = _key(None, int, "unset: the best number that divides workers")
    batch_size: int = _key(32, int, "examples for each worker and step")
    epochs: float = _key(10.0, float, "passes over the training data, by all workers together")
    steps: int | None = _key(None, int, "when set, wins over epochs")
    optimizer: Any = _key("sgd(momentum=0.9)", object, "an optax optimizer, without its rate")
    learning_rate: float = _key(0.05, float, "the rate that the schedule multiplies")
    schedule: Any = _key("constant()", object, "how the rate changes, in fractions of the run")
    weight_decay: float = _key(0.0, float, "skips biases and normalisation parameters")
    scheme: Any = _key("allreduce()", object, "what workers exchange, and when")
    precision: str = _key("float32", str, "or bfloat16, or float16; parameters stay float32")
    eval_every: int | None = _key(None, int, "in steps; unset: each epoch, or 20 times if fewer")
    eval_workers: bool = _key(False, bool, "also test each worker's own model")
    checkpoint_every: int | None = _key(None, int, "in steps; unset: about once a minute")
    seed: int = _key(0, int, "decides the first weights, the batches and all else")

    def __post_init__(self) -> None:
        for key in dataclasses.fields(self):
            value = getattr(self, key.name)
            if key.metadata["kind"] is int and not (value is None and key.default is None):
                check_whole(key.name, value, least=0 if key.name == "seed" else 1)
            if key.metadata["kind"] is bool:
                check_choice(key.name, value, True, False)
        check_number("epochs", self.epochs, "(0, inf)")
        check_number("learning_rate", self.learning_rate, "[0, inf)")
        check_number("weight_decay", self.weight_decay, "[0, inf)")
        check_choice("precision", self.precision, "float32", "bfloat16", "float16")
        for name in ("dataset", "data_dir"):
            if not isinstance(value := getattr(self, name), str | os.PathLike | None):
                raise UsageError(f"{name} must be a name or a path, not {value!r}")

    @classmethod
    def from_config(cls, config: ConfigDict | Mapping[str, Any]) -> "Settings":
        if not isinstance(config, ConfigDict | Mapping):
            raise UsageError(f"a config is like jaxsgd.default_config(), not {config!r}")
        for name in config:
            if name not in KEYS:
                raise unknown("key", name, KEYS)
        return cls(**dict(config.items()))


KEYS = {key.name: key for key in dataclasses.fields(Settings)}


def default_config() -> ConfigDict:
    """Every key with its default, for a config file's `get_config()` to override."""
    # Untyped, so that any value gets through to the checks above and their messages.
    return ConfigDict({name: FieldReference(key.default, object) for name, key in KEYS.items()})


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {file.stem: file for file in sorted(folder.glob("*.py"))}


def read_config(name: str) -> ConfigDict:
    """The config in a file, or the shipped one of that name."""
    file, shipped = Path(name.strip()).expanduser(), shipped_configs()
    if not file.is_file():
        if file.parent != Path() and file.stem not in shipped:
            raise UsageError(f"the config file {name!r} does not exist")
        if file.parent not in (Path(), Path("configs")):
            raise UsageError(f"the config file {name!r} does not exist; try --config={file.stem}")
        if file.stem.lower() not in shipped:
            raise unknown("config", name, shipped)
        file = shipped[file.stem.lower()]
    spec = importlib.util.spec_from_file_location(f"jaxsgd_config_{file.stem}", file)
    if spec is None or spec.loader is None:
        raise UsageError(f"the config {name!r} must be a Python file that defines get_config()")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if file not in shipped.values():
        sys.path.append(str(file.resolve().parent))  # for the user's modules beside it
    try:
        spec.loader.exec_module(module)
        config = module.get_config() if hasattr(module, "get_config") else None
    except Exception as error:  # the user's code can raise anything
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == spec.origin]
        place = f"{file}, line {frames[-1].lineno}" if frames else file
        raise UsageError(f"{place}: {type(error).__name__}: {first_line(error)}") from None
    if not isinstance(config, ConfigDict | Mapping):
        raise UsageError(f"{file} must define get_config(), and that must return the config")
    merged = default_config()
    for key, value in config.items():
        merged[key] = value
    return merged
