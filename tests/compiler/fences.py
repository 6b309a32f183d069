"""Memory that ends at a forbidden page, so that a kernel which goes past the end crashes."""

import ctypes
import mmap
import sys

import torch

from pg_plugins.compiler.builder import Builder


def fenced(like):
    """A tensor with the layout of a dense one, whose last byte is the last that may be touched."""
    if sys.platform == "win32" or not like.numel():
        return like
    length = -(-like.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = mmap.mmap(-1, length + mmap.PAGESIZE)
    flat = torch.frombuffer(
        pages, dtype=like.dtype, count=like.numel(), offset=length - like.nbytes
    )
    fence = ctypes.c_void_p(flat.data_ptr() + like.nbytes)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return flat.as_strided(like.shape, like.stride())


def fence_results(monkeypatch):
    """Fence the inputs and the results of every step."""
    adopt = Builder.adopt
    monkeypatch.setattr(Builder, "adopt", lambda builder, value: adopt(builder, fenced(value)))
