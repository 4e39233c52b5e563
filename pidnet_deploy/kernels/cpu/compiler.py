"""Kernels to machine code, which is cached on disk."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache as remember
from typing import Any

import llvmlite
from llvmlite import binding

from pidnet_deploy import cache
from pidnet_deploy.kernels.cpu import frame, schedule
from pidnet_deploy.kernels.cpu.code import Code
from pidnet_deploy.kernels.cpu.target import Target


class Compiler:
    """Holds the functions of one target for the life of the process."""

    def __init__(self, target: Target) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        self._target = target
        self._machine = self._new_machine()
        self._loader = binding.create_mcjit_compiler(
            binding.parse_assembly(""), self._new_machine()
        )
        self._addresses: dict[str, int] = {}
        self._lock = threading.Lock()
        address = self._function("scheduler", schedule.PARAMETERS, schedule.write_scheduler)
        # A call through ctypes releases the GIL.
        self.run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(schedule.PARAMETERS))(address)

    def kernel(self, kernel: frame.Kernel, operands: int) -> int:
        """Return the address of a kernel's function."""
        return self._function(
            kernel, frame.PARAMETERS, lambda code: kernel.write(frame.Frame(code, operands))
        )

    def _function(
        self, key: object, parameters: Sequence[Any], write: Callable[[Code], None]
    ) -> int:
        entry = cache.entry("o", key, self._target, llvmlite.__version__, cache.code_stamp())
        name = f"pidnet_{entry.stem}"
        with self._lock:
            if name not in self._addresses:
                if (machine_code := cache.load(entry)) is None:
                    code = Code(self._target, name, parameters)
                    write(code)
                    machine_code = self._compile(code.finish())
                    cache.save(entry, machine_code)
                self._loader.add_object_file(binding.ObjectFileRef.from_data(machine_code))
                self._loader.finalize_object()
                self._addresses[name] = self._loader.get_function_address(name)
            return self._addresses[name]

    def _compile(self, text: str) -> bytes:
        module = binding.parse_assembly(text)
        module.triple, module.data_layout = self._machine.triple, str(self._machine.target_data)
        module.verify()
        options = binding.create_pipeline_tuning_options(speed_level=1)
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        passes = binding.create_pass_builder(self._machine, options)
        passes.getModulePassManager().run(module, passes)
        return self._machine.emit_object(module)

    def _new_machine(self) -> Any:
        return binding.Target.from_default_triple().create_target_machine(
            self._target.name, self._target.features, opt=2, jit=True
        )


@remember
def compiler(target: Target) -> Compiler:
    """Return the process's one compiler for a target."""
    return Compiler(target)
