"""The C library's heap."""

import ctypes

_libc = ctypes.CDLL(None)


def trim() -> None:
    """Give freed memory back to the kernel, which glibc by itself does only at the very end of its heap."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
