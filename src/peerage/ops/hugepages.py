"""Transparent huge pages (2 MB) on Linux.

With 4 kB pages, each gathered row causes a TLB miss, and a newly allocated output causes many page faults.
"""

import ctypes
import mmap
import sys

from torch import Tensor

_HUGE_PAGE_BYTES = 2 << 20

if sys.platform == "linux":
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def prefer_huge_pages(tensor: Tensor) -> Tensor:
    """Request huge pages for `tensor`, before its first write, and return it. The kernel may ignore this."""
    is_large = tensor.nbytes >= 2 * _HUGE_PAGE_BYTES
    if is_large and sys.platform == "linux" and type(tensor.data) is Tensor and tensor.is_cpu:
        storage = tensor.untyped_storage()
        alignment_offset = -storage.data_ptr() % _HUGE_PAGE_BYTES
        madvise(
            storage.data_ptr() + alignment_offset,
            max(storage.nbytes() - alignment_offset, 0),
            mmap.MADV_HUGEPAGE,
        )
    return tensor
