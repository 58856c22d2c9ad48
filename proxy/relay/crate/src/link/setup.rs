//! The steps that open a connection on a link, and those that cut it.

use std::net::SocketAddr;

use rustix::io::Errno;

use super::report::{ConnectResult, Outcome, Usage};
use super::{Connection, Link, Rebuff, Stage};
use crate::clock::Time;
use crate::http2::frame::code;
use crate::http2::message::{self, Request, Response};
use crate::socket::Socket;
use crate::syn::Syn;

/// With this many outcomes that the agent has yet to take, new connections wait for it, so that no more pile up.
const MAX_UNREPORTED: usize = 1 << 16;

impl Link {
    /// The most connections that it may have under its grant for this port. Zero if it may open none by itself.
    pub fn granted(&self, port: u16) -> u32 {
        self.grants.get(&port).filter(|_| self.tally.outcomes.len() < MAX_UNREPORTED).map_or(0, |&most| most)
    }

    /// As a client, ask the peer for a connection to this port. Returns its stream.
    pub fn request(&mut self, syn: Syn, port: u16, held_since: Time, now: Time) -> u32 {
        let source = SocketAddr::new(self.terms.address, syn.ends.0.port());
        let server = SocketAddr::new(self.terms.peer, port);
        let stream = self.session.send_request(&Request::encode(source, server));
        let usage = Usage { dialled: Some(syn.ends.1).filter(|&dialled| dialled != server), ..Usage::default() };
        let window = self.session.peer_initial_window();
        let connection = Connection::new(Stage::Requested(syn.into()), port, source.port(), window, now);
        self.connections.insert(stream, Connection { held_since, usage, ..connection });
        self.watched.insert(stream);
        self.lifetime.note_request(now);
        stream
    }

    /// As a client, note that the SYN has been released to the listener.
    pub fn note_steered(&mut self, stream: u32, now: Time) {
        if let Some(syn) = self.connections.get(&stream).and_then(Connection::syn) {
            self.enter(stream, Stage::Steered(syn.clone().into()), now);
        }
    }

    /// As a client, start relaying to and from the socket that the listener has accepted.
    pub fn take_accepted(&mut self, stream: u32, socket: Socket, now: Time) {
        if let Some(connection) = self.enter(stream, Stage::Open, now) {
            connection.socket = Some(socket);
            self.tally.received += connection.deliver_backlog() as u64;
        }
    }

    /// As a client, give up a request whose application has stopped waiting.
    pub fn cancel(&mut self, stream: u32, now: Time) {
        self.reset(stream, code::CANCEL, now);
        if self.terms.is_hbone && !self.lifetime.count_own_cancellation() {
            self.drain(now);
        }
    }

    /// As a client, give up a request that the server has not acted on, so that its SYN is decided again.
    ///
    /// If this link has never had an answer, the SYN is only dropped. The application's retransmissions then pace the
    /// attempts, or a server that ends every link at its first request would be dialled in a tight loop.
    pub(super) fn give_back(&mut self, stream: u32, now: Time) {
        if let Some(Connection { stage: Stage::Requested(syn), .. }) = self.remove(stream, now) {
            self.turned_back.extend(self.lifetime.has_answered.then_some((*syn, Rebuff::Retry)));
        }
        self.drain(now);
    }

    /// As a server, the request of a connection that has yet to be admitted or refused.
    pub fn asked(&self, stream: u32) -> Option<&Request> {
        match &self.connections.get(&stream)?.stage {
            Stage::Asked(request) => Some(request),
            _ => None,
        }
    }

    /// As a server, admit a request. `dialled` is the socket to the application, which may still be connecting.
    pub fn admit(&mut self, stream: u32, port: u16, dialled: Result<Socket, Errno>, now: Time) {
        let Some(connection) = self.enter(stream, Stage::Dialling, now) else { return };
        connection.port = port;
        match dialled {
            Ok(socket) => {
                connection.socket = Some(socket);
                self.check_dial(stream, now);
            }
            Err(error) => self.fail_dial(stream, error, now),
        }
    }

    /// As a server, answer a request with a failure.
    pub fn refuse(&mut self, stream: u32, response: Response, now: Time) {
        let Some(connection) = self.connections.get_mut(&stream) else { return };
        connection.closed = connection.received_end;
        self.session.send_headers(stream, &response.encode(), true);
        self.reset(stream, code::NO_ERROR, now);
    }

    /// As a server, have the client make a request again, on another link.
    pub fn turn_away(&mut self, stream: u32, now: Time) {
        self.drain(now);
        self.reset(stream, code::REFUSED_STREAM, now);
    }

    /// Forget what the last agent has granted or been asked, so that the next one is asked.
    pub fn forget_agent(&mut self) {
        self.grants.clear();
        self.questions = 0;
        self.needs_pod = self.streams_where(|each| matches!(each.stage, Stage::Asked(_) | Stage::Answered(_))).into();
    }

    /// Reset the connections to a port, at both ends and at once. Returns the client's port of each that was open.
    ///
    /// With `spare_complete`, an application may still read what has come on a stream that is over.
    pub fn cut(&mut self, port: u16, spare_complete: bool, now: Time) -> Vec<u16> {
        self.grants.remove(&port);
        let code = if self.terms.is_hbone { code::CONNECT_ERROR } else { code::CANCEL };
        let mut source_ports = Vec::new();
        for stream in self.streams_where(|each| each.port == port && !(spare_complete && each.closed)) {
            let connection = &self.connections[&stream];
            match &connection.stage {
                Stage::Open => source_ports.push(connection.source_port),
                Stage::Requested(syn) | Stage::Answered(syn) => self.turned_back.push((*syn.clone(), Rebuff::Retry)),
                _ => {}
            }
            self.reset(stream, code, now);
        }
        source_ports
    }

    /// Answer with 200 if the dial of the application has succeeded, or with a failure if it has failed.
    pub(super) fn check_dial(&mut self, stream: u32, now: Time) {
        let socket = self.connections.get(&stream).and_then(|connection| connection.socket.as_ref());
        let application_gone = match socket.map(Socket::has_connected) {
            None | Some(Ok(false)) => return, // the application's backlog is full
            Some(Ok(true)) => false,
            Some(Err(Errno::CONNRESET | Errno::PIPE)) => true, // it has accepted, and reset the connection already
            Some(Err(error)) => return self.fail_dial(stream, error, now),
        };
        self.record(stream, ConnectResult::Connected, message::OK, now);
        self.session.send_headers(stream, &Response { status: message::OK, silent: false }.encode(), false);
        if let Some(connection) = self.enter(stream, Stage::Open, now) {
            connection.application_gone = application_gone;
            self.tally.received += connection.deliver_backlog() as u64;
        }
    }

    pub(super) fn fail_dial(&mut self, stream: u32, error: Errno, now: Time) {
        // HBONE has one status for every failure, as ztunnel does.
        let (result, status) = match (error, self.terms.is_hbone) {
            (Errno::CONNREFUSED, _) => (ConnectResult::Refused, message::SERVICE_UNAVAILABLE),
            (_, true) => (ConnectResult::Unreachable, message::SERVICE_UNAVAILABLE),
            (Errno::TIMEDOUT, false) => (ConnectResult::Silent, message::SERVICE_UNAVAILABLE),
            (_, false) => (ConnectResult::Unreachable, message::BAD_GATEWAY),
        };
        self.record(stream, result, status, now);
        self.refuse(stream, Response { status, silent: result == ConnectResult::Silent }, now);
    }

    /// Note a connection's outcome, for the agent's log.
    pub(super) fn record(&mut self, stream: u32, result: ConnectResult, status: u16, now: Time) {
        if let Some(Connection { port, source_port, held_since, usage, .. }) = self.connections.get(&stream) {
            let held = (now - *held_since).as_micros().try_into().unwrap_or(u32::MAX);
            self.tally.outcomes.push(Outcome(*port, *source_port, result as u8, status, held, usage.dialled));
        }
    }

    pub(super) fn enter(&mut self, stream: u32, stage: Stage, now: Time) -> Option<&mut Connection> {
        let connection = self.connections.get_mut(&stream)?;
        (connection.stage, connection.since) = (stage, now);
        if connection.is_open() {
            self.watched.remove(&stream);
        }
        self.changed.push(stream);
        Some(connection)
    }

    pub fn streams_where(&self, wanted: impl Fn(&Connection) -> bool) -> Vec<u32> {
        self.connections.iter().filter(|(_, connection)| wanted(connection)).map(|(&stream, _)| stream).collect()
    }
}
