"""The C library's heap."""

import ctypes

_libc = ctypes.CDLL(None)
_M_ARENA_MAX = -8  # from malloc.h


def trim() -> None:
    """Give freed memory back to the kernel, which glibc by itself does only at the very end of its heap."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def share_between_threads() -> None:
    """Keep glibc from giving each thread a heap of its own, which `trim` could not shrink. Call it early."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)
