"""Kernels to machine code, which is cached on disk."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache as remember
from typing import Any, NamedTuple

import llvmlite
from llvmlite import binding

from pidnet_deploy.compiler.cpu import frame, schedule
from pidnet_deploy.compiler.cpu.code import Code
from pidnet_deploy.compiler.cpu.target import Target
from pidnet_deploy.core import cache


class Function(NamedTuple):
    """Something to compile. The key holds all that its code depends on."""

    key: object
    parameters: Sequence[Any]
    write: Callable[[Code], None]

    @classmethod
    def of(cls, kernel: frame.Kernel, operands: int) -> "Function":
        """Describe a kernel's function."""
        return cls(kernel, frame.PARAMETERS, lambda code: kernel.write(frame.Frame(code, operands)))


SCHEDULER = Function("scheduler", schedule.PARAMETERS, schedule.write_scheduler)


class Assembler:
    """Makes object files: to load into this process, or with `shared` to link into a library."""

    def __init__(self, target: Target, *, shared: bool) -> None:
        self._key = target, shared, llvmlite.__version__, cache.code_stamp()
        self._target, self._machine = target, _machine(target, shared)

    def name(self, function: Function) -> str:
        """Return a function's symbol."""
        return f"pidnet_{cache.entry('o', function.key, self._key).stem}"

    def object_file(self, function: Function) -> bytes:
        """Return an object file that defines that symbol."""
        entry = cache.entry("o", function.key, self._key)
        if (machine_code := cache.load(entry)) is None:
            code = Code(self._target, self.name(function), function.parameters)
            function.write(code)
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


class Compiler:
    """Holds the functions of one target for the life of the process."""

    def __init__(self, target: Target) -> None:
        self._assembler = Assembler(target, shared=False)
        self._loader = binding.create_mcjit_compiler(
            binding.parse_assembly(""), _machine(target, False)
        )
        self._addresses: dict[str, int] = {}
        self._lock = threading.Lock()
        # A call through ctypes releases the GIL.
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(schedule.PARAMETERS))
        self.run = signature(self._address(SCHEDULER))

    def kernel(self, kernel: frame.Kernel, operands: int) -> int:
        """Return the address of a kernel's function."""
        return self._address(Function.of(kernel, operands))

    def _address(self, function: Function) -> int:
        name = self._assembler.name(function)
        with self._lock:
            if name not in self._addresses:
                machine_code = self._assembler.object_file(function)
                self._loader.add_object_file(binding.ObjectFileRef.from_data(machine_code))
                self._loader.finalize_object()
                self._addresses[name] = self._loader.get_function_address(name)
            return self._addresses[name]


def _machine(target: Target, shared: bool) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    form = {"reloc": "pic", "codemodel": "small"} if shared else {"jit": True}
    triple = binding.Target.from_default_triple()
    return triple.create_target_machine(target.name, target.features, opt=2, **form)


@remember
def compiler(target: Target) -> Compiler:
    """Return the process's one compiler for a target."""
    return Compiler(target)
