"""Random operands and options for an operator. Only the inputs' values vary from call to call."""

import math
import random

import numpy as np
import torch

FLOATS = (torch.float32, torch.float64)
WHOLE = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES = FLOATS * 4 + WHOLE
SPECIALS = (math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0)


class Draw:
    """Makes the choices that `seed` stands for, while a case computes with what it is handed.

    Args:
        values: the generator of the operands that vary, which are collected in `arrays`.
        inputs: those operands, if they have been made already.
        summed: whether to keep huge numbers small enough that no order of adding overflows.
    """

    def __init__(self, seed, summed, values=None, inputs=None):
        self.random, self.summed = random.Random(seed), summed
        self.values, self.inputs = values, inputs and iter(inputs)
        self.arrays, self.operands = [], []
        self.kind, self.specials = self.pick("ordinary", "special", "extreme"), SPECIALS
        self.dtype = self.pick(*DTYPES)
        self.sizes = (0, 0, 1, 2, 3) if self.chance(0.1) else (1, 1, 2, 2, 3, 4, 9, 17)
        self.shape = self.any_shape(self.pick(0, 1, 1, 2, 2, 2, 3, 4))

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def some(self, **options):
        """About half of the keyword arguments, so that their defaults are tried too."""
        return {name: value for name, value in options.items() if self.chance()}

    def size(self):
        return self.pick(*self.sizes)

    def any_shape(self, rank):
        return tuple(self.size() for _ in range(rank))

    def narrower(self, shape=None):
        """A shape that broadcasts to `shape`."""
        shape = self.shape if shape is None else shape
        if self.chance():
            return shape
        return tuple(self.pick(1, n, n) for n in shape[self.random.randint(0, len(shape)) :])

    def dim(self, extra=0):
        rank = max(len(self.shape) + extra, 1)
        return self.random.randrange(-rank, rank)

    def dims(self):
        rank = len(self.shape)
        several = self.random.sample(range(rank), self.random.randint(0, rank))
        return self.pick(None, self.dim(), self.dim(), [d - self.pick(0, rank) for d in several])

    def number(self):
        odd = {"ordinary": (), "special": SPECIALS, "extreme": (1e9, -1e-30, 1e-42, 1e-60)}
        huge = () if self.summed or self.kind != "extreme" else (300, -200, 2**40, 1e30, 1e60)
        return self.pick(0, 1, 2, -3, True, False, 1.0, 2.0, 0.3, -2.5, *odd[self.kind], *huge)

    def tensor(self, shape=None, dtype=None, below=None):
        """An input or a constant in any layout. With `below`, it holds indices."""
        shape = self.shape if shape is None else tuple(shape)
        dtype = dtype or (self.dtype if self.chance(0.8) else self.pick(*DTYPES))
        stored, arrange = self._layout(shape)
        if self.chance(0.2 if self.operands else 0.05):
            array = self._array(self.random.getrandbits(32), stored, dtype, below)
            if below is None and self.chance():  # Rules take short cuts for these.
                array = np.full_like(array, self.pick(0, 0, 1, 2))
            tensor = torch.tensor(array)
        elif self.inputs:
            tensor = next(self.inputs)
        else:
            self.arrays.append(self._array(self.values, stored, dtype, below))
            tensor = torch.from_numpy(self.arrays[-1])
        self.operands.append(tensor)
        return arrange(tensor)

    def alike(self, *shapes):
        """Tensors of one dtype."""
        return [self.tensor(shape, self.dtype) for shape in shapes]

    def floats(self, shape=None):
        return self.tensor(shape, self.dtype if self.dtype in FLOATS else torch.float32)

    def other(self, dtype=None):
        """A tensor that broadcasts to the first."""
        return self.tensor(self.narrower(), dtype)

    def operand(self):
        return self.number() if self.chance(0.35) else self.other()

    def apply(self, name, *args, **options):
        """The method `name` of a tensor, or its in-place form on a copy."""
        if hasattr(torch.Tensor, f"{name}_") and self.chance(0.3):
            return getattr(self.tensor().clone(), f"{name}_")(*args, **options)
        return getattr(self.pick(self.tensor, self.other)(), name)(*args, **options)

    def _layout(self, shape):
        """The shape of a dense tensor, and how to make from it a tensor of `shape`."""
        order = self.random.sample(range(len(shape)), len(shape))
        order = [0, 2, 3, 1] if len(shape) == 4 and self.chance(0.7) else order  # channels last
        back = [order.index(dim) for dim in range(len(shape))]
        permuted = [shape[dim] for dim in order]
        return self.pick(
            (shape, lambda x: x),
            (shape, lambda x: x),
            (permuted, lambda x: x.permute(back)),
            ((*shape, 2), lambda x: x[..., 1]),
            ([n + 1 for n in shape], lambda x: x[(slice(1, None),) * len(shape)]),
            (self.narrower(shape), lambda x: x.expand(shape)),
            # A replay skips these copies, so its layout is not the one that torch has.
            (permuted, lambda x: x.permute(back).contiguous()),
            (shape, lambda x: x.permute(order).contiguous().permute(back)),
        )

    def _array(self, seed, shape, dtype, below):
        rng = np.random.default_rng(seed)
        kind = np.dtype(str(dtype).removeprefix("torch."))
        if below is not None:
            return np.asarray(rng.integers(max(below, 1), size=shape), kind)
        if dtype == torch.bool:
            return np.asarray(rng.random(shape) < 0.5)
        if dtype in WHOLE:
            array, limits = rng.integers(-5, 6, shape).astype(kind), np.iinfo(kind)
            # Dividing the very least integer by -1 crashes torch.
            edges = [limits.min + 1, limits.max]
            odd = edges if self.kind == "extreme" and not self.summed else [0]
        else:
            array, limits = rng.normal(size=shape).astype(kind), np.finfo(kind)
            odd = self.specials
            if self.kind == "extreme":
                huge = [1e9] if self.summed else [limits.max, 1e30, 1e9, 88.5, 104, 710, 20]
                sizes = [*huge, 1e-9, 1e-30, limits.tiny, limits.smallest_subnormal * 5]
                odd = [*sizes, *(-size for size in sizes), *odd]
        share = 0 if self.kind == "ordinary" else rng.choice([0.4, 2 / (array.size + 2)])
        return np.where(rng.random(shape) < share, rng.choice(np.array(odd, kind), shape), array)
