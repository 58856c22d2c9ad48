"""The system calls that Python 3.11 does not wrap, or not in the way that is needed."""

import ctypes
import os
import signal
import socket

CLONE_NEWNS = 0x0002_0000
CLONE_NEWCGROUP = 0x0200_0000
CLONE_NEWUSER = 0x1000_0000
CLONE_NEWNET = 0x4000_0000
MS_BIND = 0x1000
MS_REC = 0x4000
MS_SLAVE = 0x8_0000
_PR_SET_PDEATHSIG = 1

_libc = ctypes.CDLL(None, use_errno=True)
# Its calls keep the interpreter's lock. While another thread is busy, getting that back takes far longer than a
# call that does not block.
_libc_with_lock = ctypes.PyDLL(None, use_errno=True)


def setns(descriptor: int, kind: int) -> None:
    _check(_libc.setns(descriptor, kind))


def unshare(kinds: int) -> None:
    _check(_libc.unshare(kinds))


def mount(source: str, target: str, flags: int) -> None:
    """For the calls that name no type of file system, such as a bind mount."""
    _check(_libc.mount(os.fsencode(source), os.fsencode(target), None, ctypes.c_ulong(flags), None))


def die_with_parent() -> None:
    """Have the kernel kill this process when the thread that started it ends."""
    _check(_libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)))


def receive_from(descriptor: int, data: ctypes.Array[ctypes.c_char], sender: ctypes.Array[ctypes.c_char]) -> int:
    """Fill the buffers from a waiting datagram, and return its length. It does not block or let other threads run."""
    size, sender_size = ctypes.c_size_t(len(data)), ctypes.byref(ctypes.c_uint32(len(sender)))
    return _check(_libc_with_lock.recvfrom(descriptor, data, size, int(socket.MSG_DONTWAIT), sender, sender_size))


def socket_option(descriptor: int, level: int, option: int, size: int) -> bytes:
    """Like `socket.getsockopt`, but it does not let other threads run."""
    value = ctypes.create_string_buffer(size)
    _check(_libc_with_lock.getsockopt(descriptor, level, option, value, ctypes.byref(ctypes.c_uint32(size))))
    return value.raw


def _check(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
