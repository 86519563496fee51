"""Redirects Python's file calls, and those of well-known native writers, to the trial's overlay."""

from __future__ import annotations

import builtins
import functools
import io
import linecache
import os
import sys
from collections.abc import Callable, Iterator
from os import getcwd, readlink, scandir
from os import open as os_open
from os import stat as os_stat
from typing import Any

from whyidle.probe.import_hook import when_imported
from whyidle.probe.trial.overlay import Access
from whyidle.probe.trial.plan import cache_overlay, overlay

READ, READ_NO_FOLLOW, CREATE, REMOVE, REPLACE, MODIFY = Access
_CHECK_SOURCES = linecache.checkcache.__code__

# The position, keyword and access of each path that a function takes.
PathArguments = tuple[tuple[int, str, Access], ...]
_OS_FUNCTIONS: dict[str, PathArguments] = {
    **dict.fromkeys(("stat", "access", "listdir", "statvfs"), ((0, "path", READ),)),
    **dict.fromkeys(("listxattr", "getxattr"), ((0, "path", READ),)),
    **dict.fromkeys(("lstat", "readlink"), ((0, "path", READ_NO_FOLLOW),)),
    **dict.fromkeys(("mkdir", "mkfifo", "mknod"), ((0, "path", CREATE),)),
    **dict.fromkeys(("remove", "unlink", "rmdir"), ((0, "path", REMOVE),)),
    **dict.fromkeys(("rename", "replace"), ((0, "src", REMOVE), (1, "dst", REMOVE))),
    **dict.fromkeys(("truncate", "chmod", "chown", "utime", "chdir"), ((0, "path", MODIFY),)),
    **dict.fromkeys(("setxattr", "removexattr"), ((0, "path", MODIFY),)),
    "link": ((0, "src", MODIFY), (1, "dst", CREATE)),
    "symlink": ((1, "dst", CREATE),),
}
_NATIVE_FUNCTIONS: dict[str, dict[str, PathArguments]] = {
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


def _locate(path: Any, access: Access, folder_fd: int | None = None) -> Any:
    """Return the path to give the kernel. A descriptor or a file object is returned as it is."""
    if not isinstance(path, str | bytes | os.PathLike):
        return path
    given = os.fspath(path)
    if not given:
        return path
    text = os.fsdecode(given)
    if folder_fd is not None:
        text = os.path.join(readlink(f"/proc/self/fd/{folder_fd}"), text)
    if not os.path.isabs(text):
        text = os.path.join(getcwd(), text)
    if text.startswith(cache_overlay.root):
        located = cache_overlay.locate(text, access)
    else:
        located = overlay.locate(text, access)
    if isinstance(given, bytes):
        return os.fsencode(located)
    return located


class _BuiltinReplacement:
    """Replaces a built-in function of a module.

    Like a built-in, and unlike a Python function, it does not become a method when a class holds
    it. It is pickled by name.
    """

    def __init__(self, module: Any, name: str, call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, getattr(module, name))
        self.__module__ = module.__name__
        self._name = name
        self._call = call
        setattr(module, name, self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._name


class _StatReplacement(_BuiltinReplacement):
    """Replaces os.stat, except for linecache's look at whether a source file has changed.

    Anomaly detection causes one for each operator and file, and the overlay would double its cost.
    """

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe().f_back
        if caller and caller.f_code is _CHECK_SOURCES:
            return os_stat(*args, **kwargs)
        return self._call(*args, **kwargs)


def _redirect_paths(original: Callable[..., Any], paths: PathArguments) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*given: Any, **kwargs: Any) -> Any:
        args = list(given)
        for position, name, access in paths:
            if kwargs.get("follow_symlinks") is False and access is READ:
                access = READ_NO_FOLLOW
            folder_fd = kwargs.pop(f"{name}_dir_fd", kwargs.pop("dir_fd", None))
            if position < len(args):
                args[position] = _locate(args[position], access, folder_fd)
            elif name in kwargs:
                kwargs[name] = _locate(kwargs[name], access, folder_fd)
        return original(*args, **kwargs)

    return call


def _os_open(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
    if flags & os.O_CREAT and flags & os.O_EXCL:
        access = CREATE
    elif flags & os.O_TRUNC:
        access = REPLACE
    elif flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
        access = MODIFY
    else:
        access = READ
    return os_open(_locate(path, access, dir_fd), flags, mode)


def _opener(path: Any, flags: int) -> int:
    return _os_open(path, flags, 0o666)


def _with_default_opener(original: Any, opener_position: int) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        # The job's own opener is kept, since it calls os.open, which is redirected too.
        opener = kwargs.pop("opener", None)
        if not opener and len(args) > opener_position:
            opener = args[opener_position]
        return original(*args[:opener_position], opener=opener or _opener, **kwargs)

    return call


def _redirected_file_io() -> type:
    """Return a subclass of io.FileIO that opens its files in the overlay."""
    original = io.FileIO
    initialise = _with_default_opener(original.__init__, 4)

    class FileIOMeta(type):
        """Counts the original class's objects, which open() still makes, as instances."""

        def __instancecheck__(cls, instance: object) -> bool:
            if cls is io.FileIO:
                return isinstance(instance, original)
            return super().__instancecheck__(instance)

    return FileIOMeta("FileIO", (original,), {"__init__": initialise, "__module__": "io"})


class _DirEntry:
    """An os.DirEntry that describes what a placeholder leads to, and not the link itself."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name = name
        self.path = os.path.join(folder, name)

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


class _ScandirIterator(Iterator[_DirEntry]):
    """What os.scandir returns for a folder that is in the overlay."""

    def __init__(self, folder: Any) -> None:
        self._entries = (_DirEntry(folder, name) for name in os.listdir(folder))

    def __next__(self) -> _DirEntry:
        return next(self._entries)

    def __enter__(self) -> _ScandirIterator:
        return self

    def close(self, *exception: object) -> None:
        self._entries.close()

    __exit__ = close


def _scandir(path: Any = None) -> Any:
    if path is None:
        path = os.curdir
    if isinstance(path, int) or not os.fspath(path):
        return scandir(path)
    if _locate(path, READ) == os.path.abspath(path):  # The trial has changed nothing there.
        return scandir(path)
    return _ScandirIterator(os.fspath(path))


def _redirect_native_functions(module: str, _import_s: object) -> None:
    for dotted_name, paths in _NATIVE_FUNCTIONS[module].items():
        *owners, name = dotted_name.split(".")
        owner = functools.reduce(getattr, owners, sys.modules[module])
        if hasattr(owner, name):
            setattr(owner, name, _redirect_paths(getattr(owner, name), paths))


def _redirect_sqlite(_import_s: object) -> None:
    from urllib.parse import quote, unquote, urlsplit

    module: Any = sys.modules["sqlite3.dbapi2"]
    original = module.connect

    def locate_database(database: Any, may_be_uri: bool) -> Any:
        if may_be_uri:
            uri = urlsplit(os.fsdecode(database))
            if uri.scheme == "file":
                if uri.path == ":memory:" or "mode=memory" in uri.query:
                    return database
                access = READ if "mode=ro" in uri.query else MODIFY
                return f"file:{quote(_locate(unquote(uri.path), access))}?{uri.query}"
        if database == ":memory:":
            return database
        return _locate(database, MODIFY)

    @functools.wraps(original)
    def connect(database: Any, *args: Any, **kwargs: Any) -> Any:
        return original(locate_database(database, bool(kwargs.get("uri"))), *args, **kwargs)

    module.connect = connect


def _redirect_os_function(name: str) -> None:
    original = getattr(os, name)
    kind = _BuiltinReplacement
    if name == "stat":
        kind = _StatReplacement
    replacement = kind(os, name, _redirect_paths(original, _OS_FUNCTIONS[name]))
    # It is left out of os.supports_dir_fd, so that shutil.rmtree works with paths.
    for supported in (os.supports_follow_symlinks, os.supports_effective_ids, os.supports_fd):
        if original in supported:
            supported.add(replacement)


def install() -> None:
    os.stat(overlay.root)  # This raises on another machine, where the job must not run.
    for name in _OS_FUNCTIONS:
        if hasattr(os, name):
            _redirect_os_function(name)
    _BuiltinReplacement(os, "open", _os_open)
    _BuiltinReplacement(os, "scandir", _scandir)
    _BuiltinReplacement(os, "getcwd", lambda: overlay.visible_path(getcwd()))
    vars(builtins)["open"] = _BuiltinReplacement(io, "open", _with_default_opener(io.open, 7))
    vars(io)["FileIO"] = _redirected_file_io()
    for module in _NATIVE_FUNCTIONS:
        when_imported(module, functools.partial(_redirect_native_functions, module))
    when_imported("sqlite3.dbapi2", _redirect_sqlite)
