"""The settings of glibc's memory allocator, for work on several threads."""

import ctypes
import platform
from functools import cache

# The numbers of mallopt(3).
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3
THREAD_HEAP = 64 << 20


@cache
def keep_thread_heaps() -> None:
    """glibc unmaps a thread's heap once it is empty, so each step would fault in its activations' pages afresh."""
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_TOP_PAD, THREAD_HEAP)
    # That stops glibc from raising these two as it goes, so they get the values at which it would end.
    mallopt(M_MMAP_THRESHOLD, THREAD_HEAP // 2)
    mallopt(M_TRIM_THRESHOLD, THREAD_HEAP)
