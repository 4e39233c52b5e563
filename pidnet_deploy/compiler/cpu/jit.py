"""Kernels to machine code, which is cached on disk, and the loading of that code."""

import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import llvmlite
from llvmlite import binding

from pidnet_deploy.compiler.cpu import kernel, scheduler
from pidnet_deploy.compiler.cpu.llvm import FunctionBuilder
from pidnet_deploy.compiler.cpu.target import Target
from pidnet_deploy.core import cache


class Function(NamedTuple):
    """Something to compile. The key holds all that its code depends on."""

    key: object
    parameters: Sequence[Any]
    emit: Callable[[FunctionBuilder], None]

    @classmethod
    def of(cls, step_kernel: kernel.Kernel, operands: int) -> "Function":
        """Describe a kernel's function."""

        def emit(code: FunctionBuilder) -> None:
            step_kernel.emit(kernel.KernelArgs(code, operands))

        return cls(step_kernel, kernel.PARAMETERS, emit)


SCHEDULER = Function("scheduler", scheduler.PARAMETERS, scheduler.emit_scheduler)
# A call through ctypes releases the GIL.
SCHEDULER_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(scheduler.PARAMETERS))

_loaders: dict[Target, Any] = {}  # which keep their code for the life of the process
_addresses: dict[str, int] = {}
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM in the middle of a call
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def load_functions(functions: Sequence[Function], target: Target) -> list[int]:
    """Return each function's address in this process."""
    with _lock:
        compiler = ObjectCompiler(target, shared=False)
        if target not in _loaders:
            empty = binding.parse_assembly("")
            _loaders[target] = binding.create_mcjit_compiler(empty, _machine(target, False))
        loader, names = _loaders[target], [*map(compiler.name, functions)]
        for name, function in zip(names, functions, strict=True):
            if name not in _addresses:
                loader.add_object_file(
                    binding.ObjectFileRef.from_data(compiler.object_file(function))
                )
                loader.finalize_object()
                _addresses[name] = loader.get_function_address(name)
        return [_addresses[name] for name in names]


class ObjectCompiler:
    """Makes object files: to load into this process, or with `shared` to link into a library."""

    def __init__(self, target: Target, *, shared: bool) -> None:
        self._key = target, shared, llvmlite.__version__, cache.source_hash()
        self._target, self._machine = target, _machine(target, shared)

    def name(self, function: Function) -> str:
        """Return a function's symbol."""
        return f"pidnet_{cache.entry('o', function.key, self._key).stem}"

    def object_file(self, function: Function) -> bytes:
        """Return an object file that defines that symbol."""
        entry = cache.entry("o", function.key, self._key)
        if (machine_code := cache.load(entry)) is None:
            code = FunctionBuilder(self._target, self.name(function), function.parameters)
            function.emit(code)
            machine_code = self._compile(code.finish())
            cache.save(entry, machine_code)
        return machine_code

    def _compile(self, text: str) -> bytes:
        module = binding.parse_assembly(text)
        module.triple, module.data_layout = self._machine.triple, str(self._machine.target_data)
        module.verify()
        options = binding.create_pipeline_tuning_options(speed_level=1)
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        passes = binding.create_pass_builder(self._machine, options)
        passes.getModulePassManager().run(module, passes)
        return self._machine.emit_object(module)


def _machine(target: Target, shared: bool) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    form = {"reloc": "pic", "codemodel": "small"} if shared else {"jit": True}
    triple = binding.Target.from_default_triple()
    return triple.create_target_machine(target.name, target.features, opt=2, **form)
