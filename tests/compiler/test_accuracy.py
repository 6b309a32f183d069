"""The compiler's own `exp`, `log` and the like, against torch's over the whole range of floats."""

import re

import numpy as np
import pytest
import torch

from pg_plugins.compiler import machine
from pg_plugins.tracing import Traced
from tests.compiler.cpus import CPUS, assembly, use_cpu


def samples(dtype):
    """Every size of number, ordinary ones densely, and those around each overflow and underflow."""
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    any_bits = np.frombuffer(rng.bytes(50_000 * limits.bits // 8), dtype)
    sizes = np.array([limits.max, limits.tiny, limits.smallest_subnormal], dtype)
    edges = np.array([*np.log(sizes), -1, 1, 20, 40], dtype)
    near = edges[:, None] + np.arange(-200, 200, dtype=dtype) * np.spacing(edges)[:, None]
    specials = [0.0, -0.0, np.inf, -np.inf, np.nan, *sizes, *-sizes]
    ordinary = [rng.normal(size=20_000) * scale for scale in (0.3, 3, 300)]
    parts = [any_bits[~np.isnan(any_bits)], near.ravel(), *ordinary, specials]
    return np.concatenate([np.asarray(part, dtype) for part in parts])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sqrt", "sigmoid"])
@pytest.mark.parametrize("cpu", CPUS)
def test_a_function_is_within_four_ulps_of_torchs(cpu, name, dtype, monkeypatch):
    use_cpu(monkeypatch, cpu)
    x, function = samples(dtype), getattr(torch, name)
    traced = Traced(lambda x: [function(x)], [])
    (found,), expected = traced(x), function(torch.from_numpy(x)).numpy()
    assert traced.replayed, traced.status
    is_exact = ~np.isfinite(expected) | (x == 0)
    np.testing.assert_array_equal(found[is_exact], expected[is_exact])
    # Torch loses the sign of the very least number in `log1p`, along with the number.
    signed = ~np.isnan(expected) & ((expected != 0) | (found == 0))
    np.testing.assert_array_equal(np.signbit(found[signed]), np.signbit(expected[signed]))
    np.testing.assert_array_max_ulp(found[~is_exact], expected[~is_exact], 4)


@pytest.mark.parametrize(
    ("cpu", "instruction"),
    [
        ("avx512", r"vdivps.*%zmm"),
        ("avx2", r"vdivps.*%ymm"),
        ("sse2", r"\sdivps"),
        ("arm", r"fdiv.*\.4s"),
    ],
)
def test_a_map_uses_the_widest_vectors_that_the_cpu_has(cpu, instruction, monkeypatch):
    use_cpu(monkeypatch, cpu)
    used, compiled = [], machine.compiled
    monkeypatch.setattr(machine, "compiled", lambda *args: used.extend(args[1]) or compiled(*args))
    Traced(lambda x: [x.tanh()], [])(np.zeros(64, np.float32))
    assert re.search(instruction, assembly(CPUS[cpu], used))
