//! A non-blocking stream socket, and its place in a level-triggered epoll.
//!
//! Sockets come with a linger time of zero: dropping one resets its peer, and only `finish` ends it cleanly.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, Result};
use rustix::net::{self, RecvFlags, SendFlags, Shutdown};

const RECEIVE: RecvFlags = RecvFlags::DONTWAIT;
const SEND: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

pub struct Socket {
    registration: Option<Registration>,
    descriptor: Arc<OwnedFd>,
    resets: bool,
}

/// Closing alone would leave a socket in the epoll for as long as another process holds it too.
struct Registration {
    epoll: Arc<OwnedFd>,
    socket: Arc<OwnedFd>,
    wanted: EventFlags,
}

impl Socket {
    pub fn new(descriptor: OwnedFd) -> Self {
        Self { descriptor: Arc::new(descriptor), registration: None, resets: true }
    }

    /// None if there is nothing to read yet, and zero at the end of the stream.
    pub fn receive(&self, buffer: &mut [u8]) -> Result<Option<usize>> {
        unless_blocked(net::recv(&self.descriptor, buffer, RECEIVE).map(|(count, _)| count))
    }

    pub fn receive_scattered(&self, buffers: &mut [IoSliceMut]) -> Result<Option<usize>> {
        let received = net::recvmsg(&self.descriptor, buffers, &mut Default::default(), RECEIVE);
        unless_blocked(received.map(|message| message.bytes))
    }

    /// Whether all has been read, and no more will come. Like any read, this can take the socket's error.
    pub fn is_at_end(&self) -> Result<bool> {
        Ok(unless_blocked(net::recv(&self.descriptor, &mut [0], RECEIVE | RecvFlags::PEEK).map(|(count, _)| count))?
            == Some(0))
    }

    /// How much the kernel took, which is nothing if it is full.
    pub fn send(&self, pieces: &[IoSlice]) -> Result<usize> {
        let sent = match pieces {
            [only] => net::send(&self.descriptor, only, SEND),
            _ => net::sendmsg(&self.descriptor, pieces, &mut Default::default(), SEND),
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

    pub fn into_descriptor(mut self) -> OwnedFd {
        self.resets = false;
        let descriptor = self.descriptor.clone();
        drop(self);
        Arc::into_inner(descriptor).expect("only the registration shares it")
    }

    pub fn wait_for(&mut self, epoll: &Arc<OwnedFd>, token: u64, readable: bool, writable: bool) -> Result<()> {
        let mut wanted = EventFlags::empty();
        wanted.set(EventFlags::IN | EventFlags::RDHUP, readable);
        wanted.set(EventFlags::OUT, writable);
        let token = EventData::new_u64(token);
        match &mut self.registration {
            // An error is reported whether it is wanted or not, and would be reported for ever.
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

impl Drop for Socket {
    /// Closing would not be enough after a failed hand-over, while the other process still holds the socket.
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
