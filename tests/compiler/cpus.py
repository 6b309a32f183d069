"""Makes the compiler work for another CPU than the one that runs the tests."""

import re

import llvmlite.binding as llvm

from pg_plugins.compiler import kernels, machine
from pg_plugins.compiler.machine import Cpu

HOST = machine.host()
_X86 = HOST.triple if HOST.triple.startswith("x86_64") else "x86_64-unknown-linux-gnu"
CPUS = {
    "host": HOST,
    "avx512": Cpu(_X86, "x86-64-v4", "+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"),
    "avx2": Cpu(_X86, "x86-64-v3", "+avx2,+fma,+bmi2"),
    "sse2": Cpu(_X86, "x86-64", "+sse2"),
    "arm": Cpu("aarch64-unknown-linux-gnu", "generic", "+neon"),
    "windows": Cpu("x86_64-pc-windows-msvc-elf", "x86-64-v3", "+avx2,+fma"),
    "macos": Cpu("arm64-apple-darwin", "apple-m1", "+neon"),
}
OTHER_CPUS = ["avx512", "avx2", "sse2", "arm"]

_checked = set()


def assembly(cpu, some_kernels):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module = llvm.parse_assembly(machine.text(some_kernels))
    module.verify()
    return machine.generator(cpu).emit_assembly(module)


def use_cpu(monkeypatch, name):
    """Kernels are chosen and compiled for that CPU, and run as they are if this one can run them.

    Otherwise the same kernels, with that CPU's widths and tiles, are compiled again to run here.
    """
    cpu, compiled = CPUS[name], machine.compiled
    has_features = set(cpu.features.split(",")) <= set(HOST.features.split(","))

    def compiled_for_both(_, wanted):
        new = [x for x in set(wanted) if (cpu, x) not in _checked and x != kernels.Driver()]
        # A call would be to a function of the system's, which might not be there.
        assert not (new and re.search(r"^\s(call|bl)\w?\s", assembly(cpu, new), re.MULTILINE))
        _checked.update((cpu, kernel) for kernel in new)
        return compiled(HOST, wanted)

    monkeypatch.setattr(machine, "host", lambda: cpu)
    if cpu.triple != HOST.triple or not has_features:
        monkeypatch.setattr(machine, "compiled", compiled_for_both)
