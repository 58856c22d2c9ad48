//! Moves links from one relay to the next, over the old one's socket. Their keys pass through no other process.
//!
//! ```text
//! new -> old   Export     which of the pods this worker takes
//! old -> new   for each of their links: a heading, its state and its sockets
//! new -> old   one byte, when it has that link whole
//! ```
//!
//! **At most one process may write with a link's keys,** since two would use the same nonce twice. The new relay runs a
//! link only if it has sent that byte, and the old one goes on with it only if that byte can never come.

use std::error::Error;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::net::sockopt::{set_socket_timeout, Timeout};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketAddrUnix, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::channel::{self, MAX_DESCRIPTORS, MAX_PACKET};
use super::messages::{Command, FORMAT};
use super::worker::{Worker, MAX_LINK_ID};
use crate::clock::Time;
use crate::export::serialise_secret;
use crate::link::Link;
use crate::plain::Plain;
use crate::socket::Socket;

/// How long either relay waits for the other. Its own links are paused meanwhile.
const TIMEOUT: Duration = Duration::from_secs(2);

/// What precedes a link's state.
#[derive(Serialize, Deserialize)]
struct Heading {
    is_plain: bool,
    length: usize,
    /// The stream of each socket that follows.
    streams: Vec<u32>,
}

/// What follows a heading.
enum Carried {
    Link(Box<Link>),
    Plain(Box<Plain>),
}

type Sockets<'a> = Vec<(u32, &'a mut Option<Socket>)>;
type Outcome<T> = Result<T, Box<dyn Error>>;

impl Worker {
    /// Take this worker's share of the links of the worker whose socket is at `path`.
    pub(super) fn pull(&mut self, path: &str) -> Outcome<()> {
        let old = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        set_timeouts(&old)?;
        net::connect(&old, &SocketAddrUnix::new(path)?)?;
        let export = Command::Export { format: FORMAT, workers: self.count, worker: self.index };
        channel::send(&old, &rmp_serde::to_vec_named(&export)?, &[], SendFlags::empty())?;
        while let Some(carried) = receive(&old)? {
            match carried {
                Carried::Link(mut link) => {
                    link.id = self.free_id_from(link.id);
                    link.resume();
                    self.add_link(*link);
                }
                Carried::Plain(mut plain) => {
                    plain.id = self.free_id_from(plain.id);
                    self.add_plain(*plain, Time::now());
                }
            }
        }
        Ok(())
    }

    fn free_id_from(&self, id: u32) -> u32 {
        (id..=MAX_LINK_ID).chain(1..id).find(|&id| self.is_free(id)).expect("there are far fewer links than IDs")
    }

    /// Give the links of some of the pods to the worker at the other end of `new`.
    pub(super) fn export(&mut self, new: &OwnedFd, workers: u64, worker: u64) {
        if set_timeouts(new).is_err() {
            return;
        }
        self.take_turns(Time::now());
        for id in self.links.ids() {
            // What the agent hears of now is left out of the state, so that the next agent does not count it again.
            self.report(id, Time::now());
            let Some(link) = self.links.change(id).filter(|link| link.terms.pod % workers == worker) else { continue };
            if !give(new, false, &link.state(), link.sockets().collect()) {
                return;
            }
            link.tally = Default::default();
            self.remove_link(id, Time::now());
        }
        self.report_plains();
        for id in self.plains.keys().copied().collect::<Vec<_>>() {
            let Some(plain) = self.plains.get_mut(&id).filter(|plain| plain.terms.pod % workers == worker) else {
                continue;
            };
            if !give(new, true, &serialise_secret(&[], plain), plain.sockets().collect()) {
                return;
            }
            plain.tally = Default::default();
            self.forget_plain(id);
        }
        let end = rmp_serde::to_vec_named(&None::<Heading>).expect("it can be encoded");
        let _ = channel::send(new, &end, &[], SendFlags::empty());
    }
}

/// Send one state with its sockets. If the new relay has taken them, close them here with no reset, and return true.
fn give(new: &OwnedFd, is_plain: bool, state: &[u8], sockets: Sockets) -> bool {
    let is_taken = send_all(new, is_plain, state, &sockets).is_ok() && is_acknowledged(new);
    if is_taken {
        sockets.into_iter().filter_map(|(_, socket)| socket.take()).for_each(|socket| drop(socket.into_descriptor()));
    }
    is_taken
}

fn send_all(new: &OwnedFd, is_plain: bool, state: &[u8], sockets: &Sockets) -> Outcome<()> {
    let (streams, sockets): (Vec<_>, Vec<_>) =
        sockets.iter().filter_map(|(stream, socket)| Some((*stream, Option::as_ref(socket)?.as_fd()))).unzip();
    let send = |packet: &[u8], descriptors| channel::send(new, packet, descriptors, SendFlags::empty());
    send(&rmp_serde::to_vec_named(&Some(Heading { is_plain, length: state.len(), streams }))?, &[])?;
    state.chunks(MAX_PACKET).try_for_each(|piece| send(piece, &[]))?;
    Ok(sockets.chunks(MAX_DESCRIPTORS).try_for_each(|descriptors| send(&[0], descriptors))?)
}

fn is_acknowledged(new: &OwnedFd) -> bool {
    let read = |flags| channel::receive(new, &mut [0], flags).is_ok();
    // After a timeout, make it impossible for the byte to be sent, and then see whether it has been meanwhile.
    read(RecvFlags::empty()) || (net::shutdown(new, Shutdown::Read).is_err() || read(RecvFlags::DONTWAIT))
}

/// None when the old relay has no more.
fn receive(old: &OwnedFd) -> Outcome<Option<Carried>> {
    let mut packet = vec![0; MAX_PACKET];
    let (length, _) = channel::receive(old, &mut packet, RecvFlags::empty())?;
    let Some(Heading { is_plain, length, streams }) = rmp_serde::from_slice(&packet[..length])? else {
        return Ok(None);
    };
    let (mut state, mut descriptors) = (Zeroizing::new(vec![0; length]), Vec::new());
    for piece in state.chunks_mut(MAX_PACKET) {
        channel::receive(old, piece, RecvFlags::empty())?;
    }
    for _ in streams.chunks(MAX_DESCRIPTORS) {
        descriptors.extend(channel::receive(old, &mut packet, RecvFlags::empty())?.1);
    }
    if descriptors.len() != streams.len() {
        return Err("this relay has no descriptor left".into());
    }
    let carried = match is_plain {
        true => rmp_serde::from_slice(&state).ok().map(Carried::Plain),
        false => Link::from_state(&state).map(|link| Carried::Link(link.into())),
    };
    let mut carried = carried.ok_or("a link's state cannot be read")?;
    channel::send(old, &[0], &[], SendFlags::empty())?;

    // Only now do the sockets become this process's to reset.
    let mut arrived = streams.into_iter().zip(descriptors).peekable();
    let sockets: Sockets = match &mut carried {
        Carried::Link(link) => link.sockets().collect(),
        Carried::Plain(plain) => plain.sockets().collect(),
    };
    for (stream, socket) in sockets {
        *socket = arrived.next_if(|(each, _)| *each == stream).map(|(_, descriptor)| Socket::new(descriptor));
    }
    Ok(Some(carried))
}

fn set_timeouts(socket: &OwnedFd) -> io::Result<()> {
    [Timeout::Recv, Timeout::Send].into_iter().try_for_each(|kind| Ok(set_socket_timeout(socket, kind, Some(TIMEOUT))?))
}
