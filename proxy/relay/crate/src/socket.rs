//! A non-blocking stream socket, and its registration with a level-triggered epoll.
//!
//! The owner passes in sockets with a linger time of zero. Dropping one resets its peer, and only `finish` ends it
//! cleanly, so that no application mistakes a failure for the end of the stream.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, Result};
use rustix::ioctl::{ioctl, Getter, Opcode};
use rustix::net::{self, RecvFlags, SendFlags, Shutdown};

const RECEIVE: RecvFlags = RecvFlags::DONTWAIT;
const SEND: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

/// How much may wait unsent in a socket at first. proxy/limits.py has the same number.
pub const MAX_UNSENT_BYTES: u32 = 128 << 10;

const SO_BUF_LOCK: libc::c_int = 72;
const SIOCOUTQ: Opcode = 0x5411;
const SIOCOUTQNSD: Opcode = 0x894B;

/// A tunnel's socket, to its peer or to an application.
pub struct Socket {
    registration: Option<Registration>,
    descriptor: Arc<OwnedFd>,
    resets: bool,
}

/// A socket's entry in an epoll, which is deleted when this is dropped. Closing the socket is not enough: the kernel
/// keeps the entry for as long as another process holds the socket too, as in a hand-over.
struct Registration {
    epoll: Arc<OwnedFd>,
    socket: Arc<OwnedFd>,
    wanted: EventFlags,
}

impl Socket {
    pub fn new(descriptor: OwnedFd) -> Self {
        Self { descriptor: Arc::new(descriptor), registration: None, resets: true }
    }

    /// A descriptor that is only closed when this is dropped, such as a listener that the agent has too.
    pub fn shared(descriptor: OwnedFd) -> Self {
        Self { descriptor: Arc::new(descriptor), registration: None, resets: false }
    }

    /// Whether a socket that has begun to connect has done so. An error says why it could not.
    pub fn has_connected(&self) -> Result<bool> {
        if net::getpeername(&self.descriptor).is_ok() {
            return Ok(true);
        }
        net::sockopt::socket_error(&self.descriptor)?.map(|()| false)
    }

    /// Set how much may wait unsent in the kernel.
    pub fn limit_unsent(&self, bytes: u32) {
        let _ = socket2::SockRef::from(&self.descriptor).set_tcp_notsent_lowat(bytes);
        // the old limit works too
    }

    /// Give the receive buffer a size, which the kernel doubles for its own overhead and then never changes.
    pub fn fix_receive_buffer(&self, bytes: usize) {
        // If that fails, the old size works too.
        let _ = net::sockopt::set_socket_recv_buffer_size(&self.descriptor, bytes);
    }

    /// The window that the other end has last offered. None on kernels before 5.4.
    pub fn offered_window(&self) -> Option<u32> {
        let mut length = size_of::<libc::tcp_info>() as libc::socklen_t;
        #[allow(unsafe_code)]
        // SAFETY: the struct has only integers, so zeros are valid. The kernel writes at most `length` bytes of it.
        let (result, info) = unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let (descriptor, value) = (self.descriptor.as_raw_fd(), std::ptr::from_mut(&mut info).cast());
            (libc::getsockopt(descriptor, libc::IPPROTO_TCP, libc::TCP_INFO, value, &mut length), info)
        };
        let has_field = length as usize > std::mem::offset_of!(libc::tcp_info, tcpi_snd_wnd);
        (result == 0 && has_field).then_some(info.tcpi_snd_wnd)
    }

    /// Undo `fix_receive_buffer`. It fails on kernels before 5.14.
    pub fn let_buffers_grow(&self) -> std::io::Result<()> {
        const NO_LOCKS: libc::c_int = 0;
        let (value, length) = (std::ptr::from_ref(&NO_LOCKS).cast(), size_of_val(&NO_LOCKS) as libc::socklen_t);
        #[allow(unsafe_code)]
        // SAFETY: the kernel reads `length` bytes at `value`, which is a constant of that size.
        let result =
            unsafe { libc::setsockopt(self.descriptor.as_raw_fd(), libc::SOL_SOCKET, SO_BUF_LOCK, value, length) };
        (result == 0).then_some(()).ok_or_else(std::io::Error::last_os_error)
    }

    pub fn take_error(&self) -> Option<Errno> {
        net::sockopt::socket_error(&self.descriptor).ok()?.err()
    }

    /// Send what `send_last` has held back.
    pub fn push(&self) {
        let _ = net::sockopt::set_tcp_nodelay(&self.descriptor, true); // it is set already, but setting it pushes
    }

    pub fn has_unread(&self) -> bool {
        rustix::io::ioctl_fionread(&self.descriptor).is_ok_and(|bytes| bytes > 0)
    }

    /// Whether the kernel has bytes that it has yet to send, and can still send.
    pub fn has_unsent(&self) -> bool {
        self.has_queued::<SIOCOUTQNSD>()
    }

    pub fn has_unacknowledged(&self) -> bool {
        self.has_queued::<SIOCOUTQ>()
    }

    fn has_queued<const QUEUE: Opcode>(&self) -> bool {
        #[allow(unsafe_code)]
        // SAFETY: both of the requests that this is used with write one int.
        let bytes = unsafe { ioctl(&self.descriptor, Getter::<QUEUE, i32>::new()) };
        bytes.is_ok_and(|bytes| bytes > 0) && net::getpeername(&self.descriptor).is_ok()
    }

    /// None if there is nothing to read yet, and zero at the end of the stream.
    pub fn receive(&self, buffer: &mut [u8]) -> Result<Option<usize>> {
        unless_blocked(net::recv(&self.descriptor, buffer, RECEIVE).map(|(count, _)| count))
    }

    pub fn receive_scattered(&self, buffers: &mut [IoSliceMut]) -> Result<Option<usize>> {
        let received = net::recvmsg(&self.descriptor, buffers, &mut Default::default(), RECEIVE);
        unless_blocked(received.map(|message| message.bytes))
    }

    /// Whether everything has been read and the peer will send no more. Like any read, this returns and clears the
    /// socket's pending error.
    pub fn is_at_end(&self) -> Result<bool> {
        Ok(unless_blocked(net::recv(&self.descriptor, &mut [0], RECEIVE | RecvFlags::PEEK).map(|(count, _)| count))?
            == Some(0))
    }

    /// Returns how many bytes the kernel took, which is zero if the send buffer is full.
    pub fn send(&self, pieces: &[IoSlice]) -> Result<usize> {
        self.send_with(pieces, SEND)
    }

    /// Like `send`, for the last bytes. The kernel holds them back for the FIN, so that one packet carries both.
    pub fn send_last(&self, pieces: &[IoSlice]) -> Result<usize> {
        self.send_with(pieces, SEND | SendFlags::MORE)
    }

    fn send_with(&self, pieces: &[IoSlice], flags: SendFlags) -> Result<usize> {
        let sent = match pieces {
            [only] => net::send(&self.descriptor, only, flags),
            _ => net::sendmsg(&self.descriptor, pieces, &mut Default::default(), flags),
        };
        Ok(unless_blocked(sent)?.unwrap_or(0))
    }

    pub fn send_end(&self) -> Result<()> {
        net::shutdown(&self.descriptor, Shutdown::Write)
    }

    /// Close, and let the kernel deliver what it still holds.
    pub fn finish(mut self) {
        self.resets = false;
        let _ = net::sockopt::set_socket_linger(&self.descriptor, None); // if this fails, it is a reset
    }

    /// Leave the epoll and give up the descriptor, without disturbing the connection.
    pub fn into_descriptor(mut self) -> OwnedFd {
        self.resets = false;
        let descriptor = self.descriptor.clone();
        drop(self);
        Arc::into_inner(descriptor).expect("only the registration shares it")
    }

    /// Have the epoll report `token` when the socket is readable or writable, as asked.
    pub fn set_interest(&mut self, epoll: &Arc<OwnedFd>, token: u64, readable: bool, writable: bool) -> Result<()> {
        let mut wanted = EventFlags::empty();
        wanted.set(EventFlags::IN | EventFlags::RDHUP, readable);
        wanted.set(EventFlags::OUT, writable);
        let token = EventData::new_u64(token);
        match &mut self.registration {
            // Leave the epoll altogether. It reports errors even with no flags set, and would do so in a tight loop.
            _ if wanted.is_empty() => self.registration = None,
            Some(current) if current.wanted == wanted => {}
            Some(current) => {
                epoll::modify(epoll, &self.descriptor, token, wanted)?;
                current.wanted = wanted;
            }
            None => {
                epoll::add(epoll, &self.descriptor, token, wanted)?;
                self.registration =
                    Some(Registration { epoll: epoll.clone(), socket: self.descriptor.clone(), wanted });
            }
        }
        Ok(())
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl Drop for Socket {
    /// Reset the connection by disconnecting the socket. Closing it would send nothing after a failed hand-over,
    /// while the other process still holds it.
    fn drop(&mut self) {
        if self.resets {
            let _ = net::connect_unspec(&self.descriptor);
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let _ = epoll::delete(&self.epoll, &self.socket);
    }
}

fn unless_blocked(result: Result<usize>) -> Result<Option<usize>> {
    match result {
        Err(Errno::AGAIN | Errno::INTR) => Ok(None),
        other => other.map(Some),
    }
}
