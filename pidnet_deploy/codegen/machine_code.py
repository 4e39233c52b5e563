"""Functions to machine code, which is cached on disk, and the loading of that code."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cache as memoised
from typing import Any, NamedTuple

import llvmlite
import numpy as np
from llvmlite import binding

from pidnet_deploy.codegen.llvm import FunctionBuilder
from pidnet_deploy.codegen.target import Target, host
from pidnet_deploy.core import cache
from pidnet_deploy.core.workers import ThreadPool, at_fork, usable_cores

_MAX_THREADS = 4  # one thread cannot write LLVM's text faster than these compile it


class Function(NamedTuple):
    """Something to compile. The key holds all that its code depends on."""

    key: object
    parameters: Sequence[Any]
    emit: Callable[[FunctionBuilder], object]


_loaders: dict[Target, Any] = {}  # which keep their code for the life of the process
_addresses: dict[str, int] = {}
_lock = threading.Lock()
# Ctrl-C on the main thread could leave llvmlite's own lock held.
_loading_thread = ThreadPool(1)
at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def load_functions(functions: Sequence[Function], target: Target) -> list[int]:
    """Return each function's address in this process."""
    return _loading_thread.submit(_load, functions, target).wait()


def _load(functions: Sequence[Function], target: Target) -> list[int]:
    with _lock:  # a forked child must not inherit LLVM in the middle of a call
        compiler = ObjectCompiler(target, shared=False)
        if target not in _loaders:
            empty = binding.parse_assembly("")
            _loaders[target] = binding.create_mcjit_compiler(empty, _machine(target, False))
        loader, names = _loaders[target], [*map(compiler.name, functions)]
        missing = {n: f for n, f in zip(names, functions, strict=True) if n not in _addresses}
        for name, data in compiler.object_files([*missing.values()]).items():
            loader.add_object_file(binding.ObjectFileRef.from_data(data))
            loader.finalize_object()
            _addresses[name] = loader.get_function_address(name)
        return [_addresses[name] for name in names]


def callable_at(address: int, parameters: int) -> Callable[..., None]:
    """Wrap a function of integers and addresses. An array passes its address. It frees the GIL."""
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * parameters)(address)

    def call(*arguments: Any) -> None:
        function(*[x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments])

    return call


def host_function(function: Function) -> Callable[..., None]:
    """Compile one function for this processor."""
    return callable_at(load_functions([function], host())[0], len(function.parameters))


class ObjectCompiler:
    """Makes object files: to load into this process, or with `shared` to link into a library."""

    def __init__(self, target: Target, *, shared: bool) -> None:
        self._key = target, shared, llvmlite.__version__, cache.source_hash()
        self._target, self._shared = target, shared

    def name(self, function: Function) -> str:
        """Return a function's symbol."""
        return f"pidnet_{cache.entry('o', function.key, self._key).stem}"

    def object_files(self, functions: Sequence[Function]) -> dict[str, bytes]:
        """Return an object file for each symbol. Those not in the cache compile side by side."""
        unique = {self.name(function): function for function in functions}
        entries = {name: cache.entry("o", f.key, self._key) for name, f in unique.items()}
        files, tasks = {name: cache.load(entry) or b"" for name, entry in entries.items()}, {}
        with closing(ThreadPool(min(usable_cores() - 1, _MAX_THREADS))) as pool:
            for name, function in unique.items():
                if not files[name]:
                    code = FunctionBuilder(self._target, name, function.parameters)
                    function.emit(code)
                    tasks[name] = pool.submit(self._compile, code.finish())
            for task in reversed(tasks.values()):
                task.run()
            files |= {name: task.wait() for name, task in tasks.items()}
        cache.save_all({entries[name]: files[name] for name in tasks})
        return files

    def _compile(self, text: str) -> bytes:
        machine = _machine(self._target, self._shared)
        module = binding.parse_assembly(text, binding.create_context())
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        # The kernels arrive unrolled and vectorised. LLVM's own pipelines would only be slow.
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_loop_rotate_pass()
        passes.add_simplify_cfg_pass()
        options = binding.create_pipeline_tuning_options(speed_level=1)
        passes.run(module, binding.create_pass_builder(machine, options))
        return _emit_object(machine, module)


def _emit_object(machine: Any, module: Any) -> bytes:
    """Do as `machine.emit_object` does, outside the one lock that llvmlite has for all its calls.

    LLVM needs no lock where each thread has its own context and its own target machine.
    """
    library = binding.ffi.lib
    with binding.ffi.OutputString() as error:
        if not (buffer := library.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, error)):
            raise RuntimeError(str(error))
    try:
        start, size = library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        library.LLVMPY_DisposeMemoryBuffer(buffer)


@memoised
def _llvm_target() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_default_triple()


def _machine(target: Target, shared: bool) -> Any:
    form = {"reloc": "pic", "codemodel": "small"} if shared else {"jit": True}
    return _llvm_target().create_target_machine(target.name, target.features, opt=2, **form)
