"""Sends Python's file calls, and those of well-known native writers, to the trial's shadow."""

from __future__ import annotations

import builtins
import functools
import io
import os
import sys
from collections.abc import Callable, Iterator
from os import getcwd, readlink, scandir
from os import open as os_open
from typing import Any

from whyidle.probe.import_hook import when_imported
from whyidle.probe.trial.overlay import Access
from whyidle.probe.trial.plan import cache_view, shadow

READ, LOOK, CREATE, REMOVE, REPLACE, MODIFY = Access

# For each function: the position, keyword and access of each path that it takes.
Paths = tuple[tuple[int, str, Access], ...]
_OS: dict[str, Paths] = {
    **dict.fromkeys(("stat", "access", "listdir", "statvfs"), ((0, "path", READ),)),
    **dict.fromkeys(("listxattr", "getxattr"), ((0, "path", READ),)),
    **dict.fromkeys(("lstat", "readlink"), ((0, "path", LOOK),)),
    **dict.fromkeys(("mkdir", "mkfifo", "mknod"), ((0, "path", CREATE),)),
    **dict.fromkeys(("remove", "unlink", "rmdir"), ((0, "path", REMOVE),)),
    **dict.fromkeys(("rename", "replace"), ((0, "src", REMOVE), (1, "dst", REMOVE))),
    **dict.fromkeys(("truncate", "chmod", "chown", "utime", "chdir"), ((0, "path", MODIFY),)),
    **dict.fromkeys(("setxattr", "removexattr"), ((0, "path", MODIFY),)),
    "link": ((0, "src", MODIFY), (1, "dst", CREATE)),
    "symlink": ((1, "dst", CREATE),),
}
_NATIVE: dict[str, dict[str, Paths]] = {
    "torch": {
        "_C.PyTorchFileWriter.__init__": ((1, "file_name", REPLACE),),  # Under torch.save.
        "_C.ScriptModule.save": ((1, "filename", REPLACE),),
        "_C.ScriptFunction.save": ((1, "filename", REPLACE),),
    },
    "torch.serialization": {"load": ((0, "f", READ),)},
    "torch.jit._serialization": {"load": ((0, "f", READ),)},
    "safetensors": {"serialize_file": ((1, "filename", REPLACE),)},
    "safetensors.torch": {"load_file": ((0, "filename", READ),)},
    "tokenizers": {"Tokenizer.save": ((1, "path", REPLACE),)},
    "cv2": {"imwrite": ((0, "filename", REPLACE),)},
}


def _located(path: Any, access: Access, folder_fd: int | None = None) -> Any:
    if not isinstance(path, str | bytes | os.PathLike) or not (given := os.fspath(path)):
        return path
    text = os.fsdecode(given)
    if folder_fd is not None:
        text = os.path.join(readlink(f"/proc/self/fd/{folder_fd}"), text)
    if not os.path.isabs(text):
        text = os.path.join(getcwd(), text)
    view = cache_view if text.startswith(cache_view.root) else shadow
    found = view.locate(text, access)
    return os.fsencode(found) if isinstance(given, bytes) else found


class _InPlaceOf:
    """Like the built-in function that it replaces, it is not bound when a class holds it."""

    def __init__(self, owner: Any, name: str, call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, getattr(owner, name))
        self.__module__, self._name, self._call = owner.__name__, name, call
        setattr(owner, name, self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._name


def _redirected(original: Callable[..., Any], paths: Paths) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*given: Any, **kwargs: Any) -> Any:
        args = list(given)
        for position, name, access in paths:
            if kwargs.get("follow_symlinks") is False and access is READ:
                access = LOOK
            folder_fd = kwargs.pop(f"{name}_dir_fd", kwargs.pop("dir_fd", None))
            if position < len(args):
                args[position] = _located(args[position], access, folder_fd)
            elif name in kwargs:
                kwargs[name] = _located(kwargs[name], access, folder_fd)
        return original(*args, **kwargs)

    return call


def _os_open(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
    if flags & os.O_CREAT and flags & os.O_EXCL:
        access = CREATE
    elif flags & os.O_TRUNC:
        access = REPLACE
    else:
        access = MODIFY if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) else READ
    return os_open(_located(path, access, dir_fd), flags, mode)


def _opener(path: Any, flags: int) -> int:
    return _os_open(path, flags, 0o666)


def _with_our_opener(original: Any, position: int) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        # An opener of the job's own calls os.open.
        opener = kwargs.pop("opener", None) or next(iter(args[position:]), None) or _opener
        return original(*args[:position], opener=opener, **kwargs)

    return call


def _file_io() -> type:
    real, initialise = io.FileIO, _with_our_opener(io.FileIO.__init__, 4)

    class Alike(type):
        def __instancecheck__(cls, thing: object) -> bool:
            return isinstance(thing, real) if cls is io.FileIO else super().__instancecheck__(thing)

    return Alike("FileIO", (real,), {"__init__": initialise, "__module__": "io"})


class _Entry:
    """A folder's entry, in which a stand-in passes for what it stands for."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self.path).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())


class _Entries(Iterator[_Entry]):
    def __init__(self, folder: Any) -> None:
        self._entries = (_Entry(folder, name) for name in os.listdir(folder))

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> _Entries:
        return self

    def close(self, *exception: object) -> None:
        self._entries.close()

    __exit__ = close


def _scandir(path: Any = None) -> Any:
    path = os.curdir if path is None else path
    if (
        isinstance(path, int)
        or not os.fspath(path)
        or _located(path, READ) == os.path.abspath(path)
    ):
        return scandir(path)
    return _Entries(os.fspath(path))


def _redirect_in(module: str, _import_s: object) -> None:
    for dotted, paths in _NATIVE[module].items():
        *owners, name = dotted.split(".")
        owner = functools.reduce(getattr, owners, sys.modules[module])
        if hasattr(owner, name):
            setattr(owner, name, _redirected(getattr(owner, name), paths))


def _redirect_sqlite(_import_s: object) -> None:
    from urllib.parse import quote, unquote, urlsplit

    module: Any = sys.modules["sqlite3.dbapi2"]
    connect = module.connect

    @functools.wraps(connect)
    def to_a_copy(database: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("uri") and (uri := urlsplit(os.fsdecode(database))).scheme == "file":
            if uri.path != ":memory:" and "mode=memory" not in uri.query:
                access = READ if "mode=ro" in uri.query else MODIFY
                database = f"file:{quote(_located(unquote(uri.path), access))}?{uri.query}"
        elif database != ":memory:":
            database = _located(database, MODIFY)
        return connect(database, *args, **kwargs)

    module.connect = to_a_copy


def install() -> None:
    os.stat(shadow.root)  # On another machine there is none, and the job must not run.
    for name in filter(functools.partial(hasattr, os), _OS):
        original = getattr(os, name)
        ours = _InPlaceOf(os, name, _redirected(original, _OS[name]))
        # Not supports_dir_fd, so that shutil.rmtree goes by paths.
        for abilities in (os.supports_follow_symlinks, os.supports_effective_ids, os.supports_fd):
            if original in abilities:
                abilities.add(ours)
    _InPlaceOf(os, "open", _os_open)
    _InPlaceOf(os, "scandir", _scandir)
    _InPlaceOf(os, "getcwd", lambda: shadow.seen_as(getcwd()))
    vars(builtins)["open"] = _InPlaceOf(io, "open", _with_our_opener(io.open, 7))
    vars(io)["FileIO"] = _file_io()
    for module in _NATIVE:
        when_imported(module, functools.partial(_redirect_in, module))
    when_imported("sqlite3.dbapi2", _redirect_sqlite)
