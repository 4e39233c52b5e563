"""How the CPU kernels are compiled by Numba, and cached."""

import io
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import IndexDataCacheFile
from numba.core.compiler_lock import global_compiler_lock as _numba_lock

from pidnet_deploy.core import cache
from pidnet_deploy.core.workers import ThreadPool, at_fork

Function = TypeVar("Function", bound=Callable[..., Any])
_compile_thread = ThreadPool(1)
at_fork(
    before=_numba_lock.acquire,
    after_in_parent=_numba_lock.release,
    after_in_child=_numba_lock.release,
)


def kernel(function: Function) -> Function:
    """Compile on the first call, keep the machine code on disk, and run without the GIL."""
    if numba.config.DISABLE_JIT:
        return function
    dispatcher = numba.njit(function, nogil=True, error_model="numpy", fastmath={"contract"})
    dispatcher.compile = partial(_compile, dispatcher.compile)
    with suppress(RuntimeError):  # nowhere to write, as in a read-only container
        dispatcher.enable_caching()
        dispatcher._cache._cache_file.__class__ = _CheckedCacheFile
    return cast(Function, dispatcher)


def _compile(compile_now: Callable[[Any], Any], signature: Any) -> Any:
    """Compile off the main thread, where Ctrl-C could leave Numba locked or half initialised."""
    if threading.get_ident() != threading.main_thread().ident:
        return compile_now(signature)
    return _compile_thread.submit(compile_now, signature).wait()


class _CheckedCacheFile(IndexDataCacheFile):  # type: ignore[misc]
    """Numba's cache files, with a checksum after the pickle. A damaged file counts as missing."""

    def _load_index(self) -> Any:
        return super()._load_index() if cache.load(Path(self._index_path)) else {}

    def _load_data(self, name: str) -> Any:
        return super()._load_data(name) if cache.load(Path(self._data_path(name))) else None

    @contextmanager
    def _open_for_write(self, path: str) -> Iterator[io.BytesIO]:
        yield (file := io.BytesIO())
        cache.write(Path(path), file.getvalue())
