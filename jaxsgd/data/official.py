"""Finding a published data set's official files, or downloading them."""

import gzip
import hashlib
import re
import tarfile
import zlib
from pathlib import Path

from jaxsgd.data.cache import cache_folder, cached
from jaxsgd.data.dataset import Dataset
from jaxsgd.data.images import is_image_folder, read_folder
from jaxsgd.data.published import SOURCES, Source
from jaxsgd.errors import UsageError

_RETRIES = 2  # after one second, and after two more


def read_official(name: str, data_dir: Path | None, image_size: int | None) -> Dataset:
    source = SOURCES[name]
    home = data_dir or cache_folder() / name
    folders = _candidates(home, name)
    files = next(filter(None, (_whole_copy(source, folder) for folder in folders)), [])
    if not files:
        pictures = next(filter(is_image_folder, folders), None)
        if pictures:
            return read_folder(pictures, image_size)
        present = _files(home)
        files = [present.get(_plain(f)) or _download(name, f, home) for f in source.downloads]
    return cached(f"{name} {home.resolve()}", files, lambda: _decode(name, files))


def _candidates(home: Path, name: str) -> list[Path]:
    """The folders below `home` in which archives and other libraries put this data set, and it."""
    names = {name.replace("_", "") + end for end in ("", "batchesbin", "binary")} | {"raw"}
    children = sorted(home.iterdir()) if home.is_dir() else []
    inner = [child for child in children if child.is_dir() and _plain(child.name) in names]
    return [*(folder for child in inner for folder in _candidates(child, name)), home]


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower()).removesuffix("gz")


def _files(folder: Path) -> dict[str, Path]:
    files = sorted(folder.glob("[!.]*"))
    return {_plain(file.name): file for file in files if file.is_file()}


def _whole_copy(source: Source, folder: Path) -> list[Path]:
    present = _files(folder)
    for names in (source.parts, source.downloads):
        if all(_plain(name) in present for name in names):
            return [present[_plain(name)] for name in names]
    return []


def _download(name: str, file: str, folder: Path) -> Path:
    import pooch  # slow to import, and needed only once

    source = SOURCES[name]
    print(f"Downloading {source.url}{file}", flush=True)
    pooch.get_logger().setLevel("WARNING")
    try:
        checksums = {file: f"sha256:{source.downloads[file]}"}
        site = pooch.Pooch(folder, source.url, checksums, retry_if_failed=_RETRIES)
        return Path(site.fetch(file, progressbar=True))
    except (OSError, ValueError) as error:
        cause = "its checksum is wrong" if type(error) is ValueError else type(error).__name__
        raise UsageError(
            f"dataset {name!r} is not in {folder}, and downloading {file} failed ({cause}); "
            f"put {', '.join(source.downloads)} from {source.url} in that folder, "
            "or set data_dir to a folder that holds the data"
        ) from None


def _decode(name: str, files: list[Path]) -> Dataset:
    source = SOURCES[name]
    contents: dict[str, bytes] = {}
    for file in files:
        _check_not_another(name, file)
        try:
            contents |= _unpack(file, source.parts)
        except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
            raise UsageError(f"{file} is damaged ({error}); replace or remove it") from None
    try:
        missing = [part for part in source.parts if part not in contents]
        if missing:
            raise UsageError(f"{missing[0]} is missing")
        return source.decode({part: contents[part] for part in source.parts})
    except UsageError as error:
        raise UsageError(f"{name} in {files[0].parent}: {error}; replace the file") from None


def _check_not_another(name: str, file: Path) -> None:
    """MNIST and Fashion-MNIST use the same file names."""
    checksum = hashlib.sha256(file.read_bytes()).hexdigest()
    for other, source in SOURCES.items():
        if other != name and checksum in source.downloads.values():
            raise UsageError(f"{file} belongs to {other}, not {name}; give each its own data_dir")


def _unpack(file: Path, parts: tuple[str, ...]) -> dict[str, bytes]:
    """The parts that `file` holds. An archive is read in memory, so it can write nowhere."""
    wanted = {_plain(part): part for part in parts}
    part = wanted.get(_plain(file.name))
    if part:
        content = file.read_bytes()
        return {part: gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content}
    with tarfile.open(file) as archive:
        members = (m for m in archive if m.isfile() and Path(m.name).name in parts)
        streams = ((Path(member.name).name, archive.extractfile(member)) for member in members)
        return {name: stream.read() for name, stream in streams if stream}
