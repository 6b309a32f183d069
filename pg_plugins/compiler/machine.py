"""Compiles kernels for this machine's CPU, and keeps the latest ones for the next program."""

import os
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from functools import cache
from threading import RLock
from typing import Any, NamedTuple, Protocol

import llvmlite.binding as llvm

from pg_plugins.compiler.writer import Function

CACHED_KERNELS = 1024

# It is held for every use of LLVM, and across a fork, so that no child finds LLVM half way through.
_lock = RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class Kernel(Protocol):
    def write(self, f: Function) -> None: ...


class Cpu(NamedTuple):
    """LLVM's names for a system, a model of CPU, and the instructions that it has."""

    triple: str
    model: str
    features: str

    @property
    def vector_bytes(self) -> int:
        return 64 if "+avx512f" in self.features else 32 if "+avx" in self.features else 16

    @property
    def registers(self) -> int:
        """How many vectors the CPU can hold without going to memory."""
        return 16 if self.triple.startswith("x86") and self.vector_bytes < 64 else 32


class Library:
    """Some kernels in executable memory, which is freed when the last of them is dropped."""

    def __init__(self, cpu: Cpu, kernels: Sequence[Kernel]) -> None:
        llvm.check_jit_execution()
        # LLVM parses the text into a "module", and keeps what it learns in a "context". That never
        # shrinks, so each library has its own, which is freed once the machine code is made.
        with (
            llvm.create_context() as context,
            llvm.parse_assembly(text(kernels), context) as module,
        ):
            code = _shared_generator(cpu).emit_object(module)
        # An "engine" puts the code where it can run. It needs a module, so it gets an empty one.
        empty = llvm.parse_assembly("", llvm.get_global_context())
        engine = llvm.create_mcjit_compiler(empty, generator(cpu))
        weakref.finalize(self, _free, engine).atexit = False
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        self.addresses = [engine.get_function_address(f"kernel{n}") for n in range(len(kernels))]


class Code(NamedTuple):
    """A compiled kernel. Its address is valid for as long as this is kept."""

    address: int
    library: Library


_cache: OrderedDict[tuple[Cpu, Kernel], Code] = OrderedDict()


@cache
def host() -> Cpu:
    with _lock:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        try:
            model, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # The system does not tell, so take only what every CPU has.
            model, features = "", ""
        return Cpu(llvm.get_process_triple(), model, features)


def compiled(cpu: Cpu, kernels: Sequence[Kernel]) -> list[Code]:
    """The code of each kernel. Those that are not in the cache are compiled together."""
    with _lock:
        if missing := [kernel for kernel in dict.fromkeys(kernels) if (cpu, kernel) not in _cache]:
            library = Library(cpu, missing)
            for kernel, address in zip(missing, library.addresses, strict=True):
                _cache[cpu, kernel] = Code(address, library)
        codes = [_cache[cpu, kernel] for kernel in kernels]
        for kernel in kernels:
            _cache.move_to_end((cpu, kernel))
        while len(_cache) > CACHED_KERNELS:
            _cache.popitem(last=False)
        return codes


def text(kernels: Sequence[Kernel]) -> str:
    """The kernels in LLVM's assembly language."""
    definitions, declarations = [], set()
    for n, kernel in enumerate(kernels):
        kernel.write(f := Function())
        definitions.append(f.text(f"kernel{n}"))
        declarations |= f.declarations
    return "\n".join([*sorted(declarations), *definitions])


def generator(cpu: Cpu) -> Any:
    """Makes machine code. LLVM's slow search for faster loops is skipped, as ours use vectors."""
    target = llvm.Target.from_triple(cpu.triple)
    return target.create_target_machine(cpu.model, cpu.features, opt=1, jit=True)


_shared_generator = cache(generator)


def _free(engine: Any) -> None:
    with _lock:
        engine.close()
