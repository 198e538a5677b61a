"""The folder of built libraries. One is used only if it is whole and nobody else could write it."""

import os
import stat
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory


def cache_folder() -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (root if root.is_absolute() else Path.home() / ".cache") / "dimwise"


def _is_private(path: Path, *, may_be_sticky: bool = False) -> bool:
    """Whether only this user and root can change it. In a sticky folder, others can only add."""
    if os.name != "posix":
        return True
    status = path.lstat()
    is_open = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    is_sticky = may_be_sticky and status.st_mode & stat.S_ISVTX
    return status.st_uid in (0, os.geteuid()) and bool(is_sticky or not is_open)


def _open_to_others(folder: Path) -> Path | None:
    """Whoever can write a folder above the cache can swap the cache for another."""
    for path in (folder, *folder.parents):
        if not _is_private(path, may_be_sticky=path is not folder):
            return path
    return None


def _checksum(key: str, library: Path) -> bytes:
    return sha256(key.encode() + library.read_bytes()).hexdigest().encode()


def _is_intact(key: str, library: Path, checksum: Path) -> bool:
    """Loading a library that is cut short would end the process."""
    try:
        return _is_private(library) and checksum.read_bytes() == _checksum(key, library)
    except OSError:
        return False


@contextmanager
def cached(key: str, build: Callable[[Path], Path]) -> Iterator[Path]:
    """The library for a key, until the block ends. `build` makes it in the folder it is given."""
    folder = cache_folder().resolve()
    for path in reversed((folder, *folder.parents)):
        if not path.is_dir():
            path.mkdir(mode=0o700, exist_ok=True)
    if (exposed := _open_to_others(folder)) is not None:
        warnings.warn(f"kernels are not cached: other users can write {exposed}", stacklevel=1)
        with TemporaryDirectory() as aside:
            yield build(Path(aside))
        return
    library = folder / f"{sha256(key.encode()).hexdigest()[:32]}.so"
    checksum = library.with_suffix(".sha256")
    if not _is_intact(key, library, checksum):
        # Built aside and renamed, so that another process never sees half a file.
        with TemporaryDirectory(dir=folder) as aside:
            built, written = build(Path(aside)), Path(aside, checksum.name)
            built.chmod(0o700)
            written.write_bytes(_checksum(key, built))
            built.replace(library)
            written.replace(checksum)
    yield library
