//! How long a link and its connections may go on: draining, closing, failing, and every timeout.
//!
//! A dark peer is noticed by TCP's user timeout, which the agent sets on the wire. A silent peer is sent a PING, so
//! that there is something to time out. The wire is always read at both ends, so a slow application is never cut by it.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::report::{Failure, Status};
use super::{Connection, Link, Stage, Terms};
use crate::clock::Time;
use crate::fault::Fault;
use crate::http2::frame::{code, MAX_31_BITS};
use crate::http2::session::Session;
use crate::record::Role;
use crate::socket::Socket;

/// How often `tick` must be called.
pub const TICK: Duration = Duration::from_millis(500);

/// For the peer's first SETTINGS.
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
const CLIENT_IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// ztunnel keeps an idle link for 5 minutes, and a client should be the one to close it.
const SERVER_IDLE_TIMEOUT: Duration = Duration::from_secs(330);
/// If the server has sent nothing for this long after a request, the link takes no new one until it is heard again.
/// After a partition TCP may wait long before it retransmits, while a new link works at once.
const UNRESPONSIVE_AFTER: Duration = Duration::from_secs(2);
/// How long a draining server still takes requests after its first GOAWAY, as RFC 9113 section 6.8 advises.
const GOAWAY_NOTICE: Duration = Duration::from_secs(1);
/// How long the peer has to close the wire: after a drain, and after a GOAWAY that names its fault.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(30);
const FAILING_TIMEOUT: Duration = Duration::from_secs(1);

/// An application whose backlog stays full this long is reported as silent, and the client's next SYN tries again.
const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
/// From the release of a SYN until its connection reaches the listener. It allows for two lost packets.
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(5);
/// An application that writes to a peer which has gone must hear of it. So if it has also not read for this long, it
/// is reset, though the peer's last bytes have yet to reach it.
const DEADLOCK_TIMEOUT: Duration = Duration::from_secs(10);

/// A link that moves this many bytes in one tick carries a bulk transfer. That is about 270 Mbit/s.
const BULK_BYTES_PER_TICK: usize = 16 << 20;

/// A request that is cancelled before its answer costs the client nothing. That is HTTP/2's "rapid reset" attack, so an
/// HBONE server ends a link that has more of them than this. Our own client moves to a new link well before then.
const CANCELLATIONS_PER_SECOND: f64 = 100.0;
const CANCELLATION_BURST: f64 = 500.0;
const MAX_OWN_CANCELLATIONS: u32 = 300;

/// A link goes through these in order, and may skip any.
#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
pub(super) enum Phase {
    Open,
    /// New connections go elsewhere, and open ones go on.
    Draining,
    /// No stream is left. The last frames are being sent, and whatever arrives is discarded.
    Closing,
    /// Our side of the wire is shut down.
    Closed,
}

/// The names of the fields are part of the hand-over's format.
#[derive(Serialize, Deserialize)]
pub(super) struct Lifetime {
    pub phase: Phase,
    /// When the phase began.
    since: Time,
    /// When a connection last ended, or else when the link began.
    pub quiet_since: Time,
    /// The last stream that the server serves, according to its GOAWAY.
    pub last_served: u32,
    /// Whether the local pod, or the peer's, is being removed.
    pub is_leaving: bool,
    pub is_peer_leaving: bool,
    /// Whether the server has answered any request.
    pub has_answered: bool,
    /// The time of our first request since the peer last sent anything.
    unheard_since: Option<Time>,
    /// The ticks since the peer last sent anything.
    silent_ticks: u32,
    bytes_this_tick: usize,
    was_busy: bool,
    cancellations: f64,
    cancelled_at: Time,
    failure: Option<Failure>,
}

/// How many streams a link may have: as many as we accept, or as we open.
pub(super) fn max_streams(terms: &Terms, role: Role) -> u32 {
    match (terms.is_hbone, role) {
        (false, _) => 1000,
        (true, Role::Server) => 200,
        (true, Role::Client) => 100,
    }
}

impl Lifetime {
    pub fn new(now: Time) -> Self {
        Self {
            phase: Phase::Open,
            since: now,
            quiet_since: now,
            last_served: MAX_31_BITS,
            is_leaving: false,
            is_peer_leaving: false,
            has_answered: false,
            unheard_since: None,
            silent_ticks: 0,
            bytes_this_tick: 0,
            was_busy: false,
            cancellations: 0.0,
            cancelled_at: now,
            failure: None,
        }
    }

    pub fn note_request(&mut self, now: Time) {
        self.unheard_since.get_or_insert(now);
    }

    pub fn note_heard(&mut self, bytes: usize) {
        (self.unheard_since, self.silent_ticks) = (None, 0);
        self.note_traffic(bytes);
    }

    pub fn note_traffic(&mut self, bytes: usize) {
        self.bytes_this_tick += bytes;
    }

    pub fn serves(&self, stream: u32) -> bool {
        stream <= self.last_served
    }

    /// Returns whether that is lower than before.
    pub fn lower_last_served(&mut self, stream: u32) -> bool {
        let is_lower = stream < self.last_served;
        self.last_served = self.last_served.min(stream);
        is_lower
    }

    /// Send the GOAWAY that names the last stream which is served.
    pub fn stop_serving(&mut self, session: &mut Session, last_served: u32, leaving: bool) {
        if self.lower_last_served(last_served) || leaving {
            session.send_goaway(self.last_served, code::NO_ERROR, leaving);
        }
    }

    pub fn count_peer_cancellation(&mut self, now: Time) -> Result<(), Fault> {
        let forgiven = (now - self.cancelled_at).as_secs_f64() * CANCELLATIONS_PER_SECOND;
        (self.cancellations, self.cancelled_at) = ((self.cancellations - forgiven).max(0.0) + 1.0, now);
        if self.cancellations > CANCELLATION_BURST {
            return Err(Fault::Http2(code::ENHANCE_YOUR_CALM, "it cancels more than 100 requests a second"));
        }
        Ok(())
    }

    /// Returns false once the client has cancelled so many requests that it should drain the link.
    pub fn count_own_cancellation(&mut self) -> bool {
        self.cancellations += 1.0;
        self.cancellations < MAX_OWN_CANCELLATIONS.into()
    }

    fn enter(&mut self, phase: Phase, now: Time) {
        (self.phase, self.since) = (phase, now);
    }
}

impl Link {
    /// Whether it may have no new connection, now or ever.
    pub fn is_draining(&self) -> bool {
        self.lifetime.phase > Phase::Open
    }

    /// Whether either end's certificate has expired. Open connections go on after that.
    pub fn is_expired(&self) -> bool {
        SystemTime::now().duration_since(UNIX_EPOCH).is_ok_and(|now| now.as_secs_f64() >= self.terms.expiry)
    }

    pub fn is_busy(&self) -> bool {
        let is_bulk = self.lifetime.was_busy || self.lifetime.bytes_this_tick > BULK_BYTES_PER_TICK;
        is_bulk && !self.connections.is_empty()
    }

    /// How many connections a client may have on it. Zero while it takes no new one.
    pub fn capacity(&self, now: Time) -> u32 {
        let is_unresponsive = self.lifetime.unheard_since.is_some_and(|since| now - since > UNRESPONSIVE_AFTER);
        let is_used_up = self.session.last_stream() >= MAX_31_BITS - 2;
        if !self.session.is_greeted() || self.is_draining() || is_unresponsive || is_used_up || self.is_expired() {
            return 0;
        }
        self.session.peer_max_streams().min(max_streams(&self.terms, self.role()))
    }

    /// Whether the wire has gone, and no application is still reading what came on it.
    pub fn has_ended(&self) -> bool {
        self.wire.is_none() && self.connections.is_empty()
    }

    pub fn status(&self, now: Time) -> Status {
        Status {
            greeted: self.session.is_greeted(),
            capacity: self.capacity(now),
            busy: self.is_busy(),
            failure: self.lifetime.failure.clone(),
            ended: self.has_ended(),
        }
    }

    /// Have new connections go elsewhere, and close the link once its streams have ended.
    ///
    /// A client sends its GOAWAY only then, since some servers end every stream above the ID that a client gives.
    pub fn drain(&mut self, now: Time) {
        self.grants.clear();
        if !self.is_draining() {
            self.lifetime.enter(Phase::Draining, now);
            if self.role() == Role::Server {
                self.session.send_goaway(MAX_31_BITS, code::NO_ERROR, false);
            }
        }
    }

    /// The local pod is being removed. Send what its applications saw acknowledged, end every stream, and close.
    pub fn leave(&mut self, now: Time) {
        let is_idle = self.connections.is_empty() && !self.tls.is_backed_up();
        if is_idle && !self.wire.as_ref().is_some_and(Socket::has_unacknowledged) {
            return self.lose_wire(true, now);
        }
        self.drain(now);
        self.lifetime.is_leaving = true;
        self.changed.extend(self.connections.keys());
        if self.lifetime.phase == Phase::Draining && (self.role() == Role::Server || !self.terms.is_hbone) {
            let last = self.session.last_stream();
            self.lifetime.stop_serving(&mut self.session, last, !self.terms.is_hbone);
        }
    }

    /// Reset the wire. With `spare_complete`, an application may still read what has come on a stream that is over.
    pub fn abort(&mut self, spare_complete: bool, now: Time) {
        self.lose_wire(false, now);
        for stream in self.streams_where(|_| !spare_complete) {
            self.remove(stream, now);
        }
    }

    /// Do what depends on time.
    pub fn tick(&mut self, has_agent: bool, now: Time) {
        self.lifetime.was_busy = std::mem::take(&mut self.lifetime.bytes_this_tick) > BULK_BYTES_PER_TICK;
        for stream in self.watched.clone() {
            self.tick_connection(stream, now);
        }
        self.ping_if_silent(now);
        let in_phase = now - self.lifetime.since;
        let closing_timeout = if self.lifetime.failure.is_some() { FAILING_TIMEOUT } else { CLOSING_TIMEOUT };
        match self.lifetime.phase {
            Phase::Open | Phase::Draining if !self.session.is_greeted() && in_phase > GREETING_TIMEOUT => {
                self.fail(Fault::Socket(Errno::TIMEDOUT), now);
            }
            Phase::Open if self.is_expired() || self.has_idled_too_long(has_agent, now) => self.drain(now),
            Phase::Draining if self.role() == Role::Server && in_phase > GOAWAY_NOTICE => {
                let last = self.session.last_stream();
                self.lifetime.stop_serving(&mut self.session, last, false);
            }
            Phase::Closing | Phase::Closed if in_phase > closing_timeout => self.lose_wire(false, now),
            _ => {}
        }
    }

    fn ping_if_silent(&mut self, now: Time) {
        self.lifetime.silent_ticks += 1;
        let is_silent = (TICK * self.lifetime.silent_ticks).as_secs_f64() >= self.terms.ping_after;
        // If a request has had no answer, a PING tells a slow application from a link that is down.
        let is_unanswered = self.lifetime.unheard_since.is_some_and(|since| (TICK..2 * TICK).contains(&(now - since)));
        if (is_silent || is_unanswered) && self.lifetime.phase < Phase::Closing {
            self.session.send_ping();
            self.lifetime.silent_ticks = 0;
        }
    }

    /// With no agent, nothing could use an idle link, and it would keep the relay from exiting.
    fn has_idled_too_long(&self, has_agent: bool, now: Time) -> bool {
        let timeout = if self.role() == Role::Client { CLIENT_IDLE_TIMEOUT } else { SERVER_IDLE_TIMEOUT };
        self.connections.is_empty() && (!has_agent || now - self.lifetime.quiet_since > timeout)
    }

    fn tick_connection(&mut self, stream: u32, now: Time) {
        let Some(connection) = self.connections.get_mut(&stream) else { return };
        let waited = now - connection.since;
        match connection.stage {
            Stage::Requested(_) | Stage::Answered(_) if waited > ANSWER_TIMEOUT => self.cancel(stream, now),
            Stage::Steered(_) if waited > ACCEPT_TIMEOUT => self.cancel(stream, now),
            Stage::Asked(_) if waited > ANSWER_TIMEOUT => self.reset(stream, code::REFUSED_STREAM, now),
            Stage::Dialling if waited > DIAL_TIMEOUT => self.fail_dial(stream, Errno::TIMEDOUT, now),
            Stage::Open if waited > DEADLOCK_TIMEOUT && is_deadlocked(connection) => {
                self.reset(stream, code::CONNECT_ERROR, now);
            }
            Stage::Open if connection.closed || connection.application_gone => self.changed.push(stream),
            Stage::Open if connection.backlog.is_empty() => {
                connection.backlog.shrink_to_fit();
                self.watched.remove(&stream);
            }
            _ => {}
        }
    }

    pub(super) fn close_if_drained(&mut self, now: Time) {
        let may_be_asked = self.role() == Role::Server && self.lifetime.last_served == MAX_31_BITS;
        if self.lifetime.phase == Phase::Draining && !may_be_asked && self.connections.values().all(|each| each.closed)
        {
            if self.role() == Role::Client {
                self.session.send_goaway(0, code::NO_ERROR, false);
            }
            self.lifetime.enter(Phase::Closing, now);
        }
    }

    /// End the wire after a fault. A peer that has broken the rules is first told which.
    pub fn fail(&mut self, fault: Fault, now: Time) {
        let was_closing = self.lifetime.phase >= Phase::Closing;
        if !was_closing {
            self.lifetime.failure = Some(Failure { cause: fault.cause().into(), reason: fault.to_string() });
        }
        match fault {
            Fault::Http2(code, _) if !was_closing => {
                self.lifetime.enter(Phase::Closing, now); // first, or ending a stream would announce a clean drain
                self.end_streams(now);
                self.session.send_goaway(self.session.last_stream().min(self.lifetime.last_served), code, false);
            }
            _ => self.lose_wire(fault == Fault::Closed, now),
        }
    }

    fn lose_wire(&mut self, cleanly: bool, now: Time) {
        self.end_streams(now);
        self.lifetime.enter(Phase::Closed, now);
        if let Some(wire) = self.wire.take().filter(|_| cleanly) {
            wire.finish();
        }
    }

    /// Reset every connection whose stream is not over.
    fn end_streams(&mut self, now: Time) {
        self.grants.clear();
        for stream in self.streams_where(|connection| !connection.closed) {
            self.connections[&stream].socket.iter().for_each(Socket::push);
            self.give_back(stream, now);
        }
    }
}

/// Whether each end is writing to one that has gone, while it is the other's turn to read.
fn is_deadlocked(connection: &Connection) -> bool {
    connection.application_gone || (connection.closed && connection.socket.as_ref().is_some_and(Socket::has_unread))
}
