//! A Unix socket of packets, each of which may bring descriptors.

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use serde::Serialize;

use super::messages::Event;
use crate::socket::Socket;

/// The longest packet, and the most descriptors that one may bring.
pub const MAX_PACKET: usize = 128 << 10;
pub const MAX_DESCRIPTORS: usize = 250;

/// With this many events unsent, the agent counts as stalled, and gets no more of those that can wait.
const STALLED_AFTER: usize = 256;

const ANCILLARY_SPACE: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));

/// The connection to the agent. Sending never waits, so that a stalled agent stalls no link.
pub struct Channel {
    pub socket: Socket,
    /// Whether the agent has had the list of links. Before that, it could not place their news.
    pub knows_links: bool,
    unsent: VecDeque<(Vec<u8>, Option<OwnedFd>)>,
}

impl Channel {
    pub fn new(socket: Socket) -> Self {
        Self { socket, knows_links: false, unsent: VecDeque::new() }
    }

    pub fn is_backed_up(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn is_stalled(&self) -> bool {
        self.unsent.len() >= STALLED_AFTER
    }

    pub fn queue(&mut self, event: &Event, descriptor: Option<OwnedFd>) {
        // "Human readable" makes an address a string.
        let mut encoder = rmp_serde::Serializer::new(Vec::new()).with_struct_map().with_human_readable();
        event.serialize(&mut encoder).expect("every event can be encoded");
        self.unsent.push_back((encoder.into_inner(), descriptor));
    }

    pub fn flush(&mut self) -> Result<()> {
        while let Some((packet, descriptor)) = self.unsent.front() {
            let descriptor = descriptor.as_ref().map(AsFd::as_fd);
            match send(&self.socket, packet, descriptor.as_slice(), SendFlags::DONTWAIT) {
                Err(Errno::AGAIN) => break,
                sent => sent?,
            }
            self.unsent.pop_front();
        }
        Ok(())
    }
}

pub fn send(socket: impl AsFd, packet: &[u8], descriptors: &[BorrowedFd], flags: SendFlags) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); ANCILLARY_SPACE];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        assert!(ancillary.push(SendAncillaryMessage::ScmRights(descriptors)));
    }
    rustix::io::retry_on_intr(|| {
        net::sendmsg(&socket, &[IoSlice::new(packet)], &mut ancillary, flags | SendFlags::NOSIGNAL).map(drop)
    })
}

/// Receive a packet, and return its length and its descriptors. The end of the connection is the error `PIPE`.
///
/// Descriptors for which this process has no room are lost, so the caller must count those that it gets.
pub fn receive(socket: impl AsFd, buffer: &mut [u8], flags: RecvFlags) -> Result<(usize, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); ANCILLARY_SPACE];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let message = rustix::io::retry_on_intr(|| {
        net::recvmsg(&socket, &mut [IoSliceMut::new(buffer)], &mut ancillary, flags | RecvFlags::CMSG_CLOEXEC)
    })?;
    let mut descriptors = Vec::new();
    for each in ancillary.drain() {
        if let RecvAncillaryMessage::ScmRights(more) = each {
            descriptors.extend(more);
        }
    }
    match message.bytes {
        0 => Err(Errno::PIPE),
        _ if message.flags.contains(ReturnFlags::TRUNC) => Err(Errno::MSGSIZE),
        length => Ok((length, descriptors)),
    }
}
