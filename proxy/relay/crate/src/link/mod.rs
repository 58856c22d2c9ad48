//! A link: one TLS connection with a peer, whose HTTP/2 streams each carry an application's connection.
//!
//! A link is either a `watchword/2` tunnel or an HBONE link. It never blocks, and acts in *turns*. In a turn it reads
//! each ready socket at most once, and sends all that this has produced with one system call. Between turns all its
//! state can be serialised, for a hand-over.
//!
//! The wire is always read, since each stream has a window and so a bounded backlog. That is why a stalled application
//! holds up no other. An application is read only while its stream has window and the wire has room.
//!
//! - this file: a turn, and the way from the applications to the wire
//! - `receive`: the way from the wire to the applications
//! - `setup`: opening, answering and cutting connections
//! - `lifetime`: draining, closing and every timeout

mod buffers;
mod connection;
mod lifetime;
mod receive;
pub mod report;
mod setup;
mod window;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::event::epoll::EventFlags;
use serde::{Deserialize, Serialize};

use self::connection::Progress;
pub use self::connection::{Connection, Stage};
pub use self::lifetime::TICK;
use self::lifetime::{Lifetime, Phase};
use self::report::Tally;
use crate::clock::Time;
use crate::fault::Fault;
use crate::http2::frame::{self, code};
use crate::http2::session::Session;
use crate::record::{self, Role};
use crate::socket::{Socket, MAX_UNSENT_BYTES};
use crate::stream::{Batch, Scratch, Stream};
use crate::syn::Syn;

/// The stream ID that stands for the wire, in an epoll token and in `Link::ready`.
pub const WIRE: u32 = 0;

/// The data of a frame that fills a record.
const FULL_DATA: usize = record::FULL_CONTENT - frame::HEADER;
/// A link fails with this much unsent. Answers to PINGs and the like cannot wait, and pile up if they go unread.
const MAX_UNSENT: usize = 4 << 20;
/// How much may wait in the kernel on a fast wire. Every stream queues behind that, so a slow wire gets less.
const MAX_UNSENT_BULK_BYTES: u32 = 1 << 20;
/// How far the windows of all one pod's streams may grow together.
pub const WINDOW_BUDGET: u32 = 128 << 20;

/// What the agent says of a link when it gives it to the relay. It never changes.
#[derive(Serialize, Deserialize)]
pub struct Terms {
    /// The local pod, as the inode of its network namespace.
    pub pod: u64,
    pub address: IpAddr,
    pub peer: IpAddr,
    pub is_hbone: bool,
    /// When the first of the two certificates expires, in Unix time.
    pub expiry: f64,
    /// After this many seconds in which the peer has sent nothing, it is sent a PING.
    pub ping_after: f64,
    /// The agent's own record of the link, which the relay only keeps for the next agent.
    #[serde(with = "serde_bytes")]
    pub note: Vec<u8>,
}

/// What a link needs for a turn, beside itself.
pub struct Context<'a> {
    pub epoll: &'a Arc<OwnedFd>,
    pub now: Time,
    /// How far the windows of the pod's other links have grown.
    pub others_growth: u32,
}

/// Dropping a link resets all its sockets. The names of the fields are part of the hand-over's format.
#[derive(Serialize, Deserialize)]
pub struct Link {
    /// The upper half of its epoll tokens. The lower half is a stream ID.
    pub id: u32,
    pub terms: Terms,
    #[serde(skip)]
    wire: Option<Socket>,
    tls: Stream,
    session: Session,
    /// The start of a frame whose rest has yet to come.
    #[serde(with = "serde_bytes")]
    partial_frame: Vec<u8>,
    connections: BTreeMap<u32, Connection>,
    /// The connections that have something to send and wait for room on the wire, oldest first.
    waiting: VecDeque<u32>,
    /// The connections that `tick` must look at: those that are being set up, are ending, or hold a buffer.
    watched: BTreeSet<u32>,
    /// The connections that have changed in this turn.
    changed: Vec<u32>,
    /// How far the windows of this link's streams have grown.
    growth: u32,
    /// Whether the wire has been given `MAX_UNSENT_BULK_BYTES`.
    has_bulk_limit: bool,
    lifetime: Lifetime,
    pub tally: Tally,
    /// The connections whose next step needs the pod's sockets, or the agent.
    pub needs_pod: VecDeque<u32>,
    /// SYNs that must be refused, or decided again.
    #[serde(skip)]
    pub turned_back: Vec<(Syn, Rebuff)>,
    /// The ports to which the relay may open connections by itself, each with the most that the link may then have.
    #[serde(skip)]
    pub grants: BTreeMap<u16, u32>,
    /// The requests that the agent has been asked about, and has not answered.
    #[serde(skip)]
    pub questions: u32,
    /// What epoll has reported for the next turn, by stream ID.
    #[serde(skip)]
    pub ready: Vec<(u32, EventFlags)>,
}

/// What to do with a SYN whose request has not led to a connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rebuff {
    Refused,
    Unreachable,
    /// The server has not acted on the request, so it can be made again on another link.
    Retry,
}

impl Link {
    pub fn new(id: u32, terms: Terms, wire: OwnedFd, tls: Stream, now: Time) -> Self {
        Self {
            id,
            wire: Some(Socket::new(wire)),
            session: Session::new(tls.role(), lifetime::max_streams(&terms, Role::Server), now),
            terms,
            tls,
            partial_frame: Vec::new(),
            connections: BTreeMap::new(),
            waiting: VecDeque::new(),
            watched: BTreeSet::new(),
            changed: Vec::new(),
            growth: 0,
            has_bulk_limit: false,
            lifetime: Lifetime::new(now),
            tally: Tally::default(),
            needs_pod: VecDeque::new(),
            turned_back: Vec::new(),
            grants: BTreeMap::new(),
            questions: 0,
            ready: vec![(WIRE, EventFlags::IN)], // for what was read past the handshake
        }
    }

    pub fn role(&self) -> Role {
        self.tls.role()
    }

    pub fn growth(&self) -> u32 {
        self.growth
    }

    pub fn connections(&self) -> &BTreeMap<u32, Connection> {
        &self.connections
    }

    /// Each socket with its stream ID, for a hand-over.
    pub fn sockets(&mut self) -> impl Iterator<Item = (u32, &mut Option<Socket>)> {
        let applications = self.connections.iter_mut().map(|(&stream, connection)| (stream, &mut connection.socket));
        std::iter::once((WIRE, &mut self.wire)).chain(applications)
    }

    /// After a hand-over, have the next turn register every socket.
    pub fn resume(&mut self) {
        self.changed = self.connections.keys().copied().collect();
    }

    /// The first part of a turn: read and write the sockets that are `ready`. `end_turn` must follow.
    pub fn begin_turn(&mut self, scratch: &mut Scratch, context: &Context) {
        scratch.batch.clear();
        let mut ready = std::mem::take(&mut self.ready);
        for (stream, flags) in ready.drain(..) {
            let result = match stream {
                WIRE => self.serve_wire(flags, scratch, context),
                _ => self.serve_application(stream, flags, &mut scratch.batch, context),
            };
            if let Err(fault) = result {
                self.fail(fault, context.now);
            }
        }
        self.ready = ready;
    }

    /// The last part of a turn: send what has been produced, and register for what would let the link go on.
    pub fn end_turn(&mut self, batch: &mut Batch, context: &Context) {
        while let Err(fault) = self.flush(batch, context) {
            self.fail(fault, context.now);
        }
    }

    fn flush(&mut self, batch: &mut Batch, context: &Context) -> Result<(), Fault> {
        for _ in 0..self.waiting.len() {
            let Some(stream) = self.has_room().then(|| self.waiting.pop_front()).flatten() else { break };
            if let Some(connection) = self.connections.get_mut(&stream) {
                connection.waiting = false;
                self.read_application(stream, false, batch, context)?;
            }
        }
        while let Some(stream) = self.changed.pop() {
            self.settle(stream, context)?;
        }
        self.close_if_drained(context.now);

        let is_busy = self.is_busy();
        let Some(wire) = &mut self.wire else { return Ok(()) };
        if std::mem::replace(&mut self.has_bulk_limit, is_busy) != is_busy {
            wire.limit_unsent(if is_busy { MAX_UNSENT_BULK_BYTES } else { MAX_UNSENT_BYTES });
        }
        self.tls.queue_plaintext(batch, &std::mem::take(&mut self.session.output), wire)?;
        self.tls.send(batch, wire)?;
        if self.tls.unsent() > MAX_UNSENT {
            return Err(Fault::Http2(code::ENHANCE_YOUR_CALM, "it asks for answers that it does not read"));
        }
        if self.lifetime.phase == Phase::Closing && !self.tls.is_backed_up() {
            self.lifetime.phase = Phase::Closed;
            wire.send_end()?;
        }
        // A writable wire gives the link its next turn at once, which the connections that still wait need.
        let wants_turn = !self.waiting.is_empty() && self.session.send_window() > 0;
        Ok(wire.set_interest(context.epoll, token(self.id, WIRE), true, self.tls.is_backed_up() || wants_turn)?)
    }

    fn has_room(&self) -> bool {
        !self.tls.is_backed_up() && self.session.send_window() > 0
    }

    fn serve_application(
        &mut self,
        stream: u32,
        flags: EventFlags,
        batch: &mut Batch,
        context: &Context,
    ) -> Result<(), Fault> {
        let Some(connection) = self.connections.get_mut(&stream) else { return Ok(()) };
        if matches!(connection.stage, Stage::Dialling) {
            self.check_dial(stream, context.now);
            return Ok(());
        }
        connection.is_writable |= flags.contains(EventFlags::OUT);
        let delivered = connection.deliver_backlog();
        if delivered > 0 {
            connection.since = context.now;
            self.tally.received += delivered as u64;
        }
        if flags == EventFlags::OUT || connection.waiting {
            self.changed.push(stream);
            return Ok(());
        }
        self.read_application(stream, flags.contains(EventFlags::RDHUP), batch, context)
    }

    /// Read once from an application, straight into the records that carry its data. With `ending`, its FIN has
    /// arrived, perhaps behind data that is unread.
    fn read_application(
        &mut self,
        stream: u32,
        ending: bool,
        batch: &mut Batch,
        context: &Context,
    ) -> Result<(), Fault> {
        self.changed.push(stream);
        let (has_room, is_leaving) = (self.has_room(), self.lifetime.is_leaving);
        let (Some(connection), Some(wire)) = (self.connections.get_mut(&stream), &self.wire) else { return Ok(()) };
        let Some(socket) = connection.socket.as_ref().filter(|_| connection.is_sending()) else { return Ok(()) };
        if connection.send_window <= 0 {
            return Ok(());
        }
        if !has_room {
            self.wait_for_room(stream);
            return Ok(());
        }

        // The frames that are queued go first, since one of them may be this stream's response.
        self.tls.queue_plaintext(batch, &std::mem::take(&mut self.session.output), wire)?;
        let window = self.session.send_window().min(connection.send_window as u32) as usize;
        let limit = if connection.is_bulk { window } else { window.min(FULL_DATA) };
        let header = |length| frame::header(frame::DATA, 0, stream, length);
        let at_end = match self.tls.queue_read(batch, socket, limit, header, wire)? {
            Ok(Some(count @ 1..)) => {
                self.session.spend_window(count as u32);
                self.tally.sent += count as u64;
                connection.usage.sent += count as u64;
                self.lifetime.note_traffic(count);
                if count >= FULL_DATA {
                    let first_window = self.session.peer_initial_window();
                    let is_fast = buffers::is_fast(first_window, connection.send_window, connection.usage.sent);
                    connection.buffers.fit_receiving(socket, is_fast);
                }
                connection.send_window -= count as i64;
                (connection.is_bulk, connection.since) = (count >= limit.min(FULL_DATA), context.now);
                // Check for the end of the stream in this turn, so that it shares a packet with the last data.
                if ending {
                    socket.is_at_end()
                } else {
                    Ok(false)
                }
            }
            Ok(None) if is_leaving => Err(rustix::io::Errno::CONNABORTED), // all that it saw acknowledged has been sent
            read => read.map(|count| count == Some(0)),
        };
        match at_end {
            Ok(false) => {}
            // A socket reports a reset only once. If a write has had that error, a read looks like a clean end.
            Ok(true) if !connection.application_gone => {
                connection.sent_end = true;
                self.session.send_end(stream);
            }
            Ok(true) | Err(_) => self.reset(stream, code::CONNECT_ERROR, context.now),
        }
        Ok(())
    }

    fn wait_for_room(&mut self, stream: u32) {
        if let Some(connection) = self.connections.get_mut(&stream).filter(|connection| !connection.waiting) {
            connection.waiting = true;
            self.waiting.push_back(stream);
        }
    }

    /// After a change to a connection: end it if it is over, and otherwise credit its peer and update its interest.
    fn settle(&mut self, stream: u32, context: &Context) -> Result<(), Fault> {
        let budget = WINDOW_BUDGET.saturating_sub(context.others_growth + self.growth);
        let Some(connection) = self.connections.get_mut(&stream) else { return Ok(()) };
        let progress = connection.settle();
        if progress == Progress::Over {
            connection.finish();
        }
        if progress == Progress::Over || (self.lifetime.is_leaving && !connection.is_sending()) {
            let code = if connection.application_gone { code::CONNECT_ERROR } else { code::NO_ERROR };
            self.reset(stream, code, context.now);
            return Ok(());
        }
        if progress == Progress::Lingering && self.watched.insert(stream) {
            connection.since = context.now;
        } else if connection.backlog.capacity() > 0 {
            self.watched.insert(stream);
        }

        let is_behind = connection.is_behind();
        if !connection.received_end && !connection.closed {
            let (before, window) = (connection.window.growth(), &mut connection.window);
            let credit = if self.lifetime.is_peer_leaving {
                window.take_parting_credit(budget)
            } else if is_behind {
                0
            } else {
                let room = || connection.socket.as_ref().and_then(Socket::offered_window);
                window.take_credit(context.now, self.session.round_trip(), budget, room)
            };
            let growth = window.growth();
            self.growth += growth - before;
            if credit > 0 {
                self.session.send_credit(stream, credit);
            }
            if credit > 0 || is_behind {
                connection.socket.iter().for_each(|socket| connection.buffers.fit_sending(socket, growth));
            }
        }

        let readable = connection.is_sending() && connection.send_window > 0 && !connection.waiting;
        let writable = is_behind || matches!(connection.stage, Stage::Dialling);
        if let Some(socket) = &mut connection.socket {
            socket.set_interest(context.epoll, token(self.id, stream), readable, writable)?;
        }
        if readable && self.lifetime.is_leaving {
            self.wait_for_room(stream); // only a read can tell that nothing is left
        }
        Ok(())
    }

    /// Remove a connection, and reset its stream unless that is over. Its socket is reset too, if it still has one.
    pub fn reset(&mut self, stream: u32, code: u32, now: Time) {
        if self.remove(stream, now).is_some_and(|connection| !connection.closed) {
            self.session.send_reset(stream, code);
        }
    }

    fn remove(&mut self, stream: u32, now: Time) -> Option<Connection> {
        let connection = self.connections.remove(&stream)?;
        self.watched.remove(&stream);
        if connection.waiting {
            self.waiting.retain(|&each| each != stream);
        }
        self.growth -= connection.window.growth();
        // The agent has counted only the requests that were admitted.
        self.tally.closed += u32::from(!matches!(connection.stage, Stage::Asked(_)));
        if matches!(connection.stage, Stage::Answered(_) | Stage::Steered(_) | Stage::Open) {
            let Connection { usage, port, source_port, held_since, .. } = &connection;
            self.tally.endings.push(usage.ending(*port, *source_port, *held_since, now));
        }
        self.lifetime.quiet_since = now;
        Some(connection)
    }
}

pub fn token(link: u32, stream: u32) -> u64 {
    u64::from(link) << 32 | u64::from(stream)
}
