"""The C library's heap."""

import ctypes

_libc = ctypes.CDLL(None)
_M_ARENA_MAX = -8  # from malloc.h


def trim() -> None:
    """Give freed memory back to the kernel, which glibc by itself does only at the very end of its heap."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def use_one_arena() -> None:
    """Make all threads share one heap, since `trim` cannot shrink the others. Call it before any thread starts."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)
