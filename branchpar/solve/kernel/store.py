"""The disk cache of compiled kernels. It only saves time, so an unusable file is ignored."""

import hashlib
import marshal
import os
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

VARIABLE = "BRANCHPAR_CACHE"
_MOST_BYTES = 2**27
_SUFFIX = ".branchpar-kernel"
_DIGEST = hashlib.sha256().digest_size


def _folder() -> Path | None:
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "branchpar")
    chosen = os.environ.get(VARIABLE) or usual
    return None if chosen == "off" else Path(os.path.expanduser(chosen))


@cache
def _versions() -> bytes:
    """Return a hash of Python's and torch's versions and of the code that generates kernels."""
    package = Path(__file__).parents[2]
    paths = sorted(
        path
        for name in ("solve", "codegen", "replay/optim")
        for path in (package / name).rglob("*.py")
    )
    versions = f"{sys.version} {torch.__version__} {torch.version.cuda}".encode()
    return hashlib.sha256(b"".join([versions, *map(Path.read_bytes, paths)])).digest()


def name_for(description: str) -> str:
    return hashlib.sha256(_versions() + description.encode()).hexdigest() + _SUFFIX


def _seal(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()


def read(name: str) -> Any:
    """Return the value stored under a name, or None if its file is missing or damaged."""
    if (folder := _folder()) is None:
        return None
    try:
        stored = (folder / name).read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(folder / name)
    is_whole = stored[:_DIGEST] == _seal(name, stored[_DIGEST:])
    return marshal.loads(stored[_DIGEST:]) if is_whole else None


def write(name: str, value: Any) -> None:
    """Store a value atomically, and delete the least recently used files beyond the size limit."""
    if (folder := _folder()) is None:
        return
    contents = marshal.dumps(value)
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(suffix=_SUFFIX, dir=folder, delete=False) as file:
            file.write(_seal(name, contents) + contents)
        os.replace(file.name, folder / name)
        files = {path: path.stat() for path in folder.glob(f"*{_SUFFIX}")}
        total = 0
        for path in sorted(files, key=lambda path: -files[path].st_mtime_ns):
            if (total := total + files[path].st_size) > _MOST_BYTES:
                path.unlink(missing_ok=True)
