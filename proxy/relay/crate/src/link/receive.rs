//! The way from the wire to the applications: reading, decrypting, and acting on each frame.

use std::io::IoSlice;

use rustix::event::epoll::EventFlags;

use super::lifetime::{self, Phase};
use super::report::ConnectResult;
use super::{Connection, Context, Link, Rebuff, Stage};
use crate::clock::Time;
use crate::fault::Fault;
use crate::http2::frame::{code, MAX_31_BITS};
use crate::http2::message::{self, Request, Response};
use crate::http2::session::{Incoming, WINDOW_TOO_LARGE};
use crate::record::Role;
use crate::stream::Scratch;

/// The most DATA frames that go to an application in one write.
const MAX_PIECES: usize = 64;

/// Consecutive DATA frames of one stream, which are written together.
#[derive(Default)]
struct Run<'a> {
    stream: u32,
    pieces: Vec<IoSlice<'a>>,
}

impl Link {
    pub(super) fn serve_wire(
        &mut self,
        flags: EventFlags,
        scratch: &mut Scratch,
        context: &Context,
    ) -> Result<(), Fault> {
        let Some(wire) = &self.wire else { return Ok(()) };
        // A failed write is reported only after the read, since what has arrived may say why the peer has gone.
        let written = self.tls.send_backlog(wire);
        if flags == EventFlags::OUT {
            return written;
        }
        let Scratch { ciphertext, plaintext, .. } = scratch;
        if self.lifetime.phase >= Phase::Closing {
            // Go on reading: closing a socket with unread bytes sends a reset, and the peer could lose our last frames.
            return if wire.receive(ciphertext)? == Some(0) { Err(Fault::Closed) } else { written };
        }

        let kept = self.partial_frame.len();
        plaintext[..kept].copy_from_slice(&self.partial_frame);
        let (count, read) = self.tls.receive(wire, ciphertext, &mut plaintext[kept..]);
        if count > 0 {
            self.lifetime.note_heard(count);
            let (mut rest, mut run) = (&plaintext[..kept + count], Run::default());
            let parsed = self.take_frames(&mut rest, &mut run, context.now);
            self.deliver(&mut run);
            parsed?;
            self.partial_frame = rest.to_vec();
        }
        read.and(written)
    }

    fn take_frames<'a>(&mut self, input: &mut &'a [u8], run: &mut Run<'a>, now: Time) -> Result<(), Fault> {
        while let Some(incoming) = self.session.receive(input, now)? {
            let continues_run = matches!(incoming, Incoming::Data { stream, .. } if stream == run.stream);
            if !continues_run || run.pieces.len() == MAX_PIECES {
                self.deliver(run);
            }
            match incoming {
                Incoming::Handled => {}
                Incoming::Data { stream, data, cost, end } => {
                    if self.take_data(stream, data.len() as u32, cost, end, now)? && !data.is_empty() {
                        run.stream = stream;
                        run.pieces.push(IoSlice::new(data));
                    }
                }
                Incoming::Request { stream, request, end } => self.take_request(stream, request, end, now)?,
                Incoming::Response { stream, response, end } => self.take_response(stream, response, end, now),
                Incoming::Reset { stream, code } => self.take_reset(stream, code, now)?,
                Incoming::Credit { stream, amount } => self.change_send_window(stream, amount.into())?,
                Incoming::Settings { window_change: 0 } => {}
                Incoming::Settings { window_change } => {
                    for stream in self.streams_where(|_| true) {
                        self.change_send_window(stream, window_change)?;
                    }
                }
                Incoming::GoAway { last_served, leaving } => self.take_goaway(last_served, leaving, now),
            }
        }
        Ok(())
    }

    fn deliver(&mut self, run: &mut Run) {
        if !run.pieces.is_empty() {
            if let Some(connection) = self.connections.get_mut(&run.stream) {
                self.tally.received += connection.deliver(&run.pieces) as u64;
            }
            run.pieces.clear();
        }
    }

    /// The connection of a stream that is not over, noted as changed. The frames of any other stream are ignored, since
    /// the peer may have sent them before it learnt of a reset.
    fn live(&mut self, stream: u32) -> Option<&mut Connection> {
        let connection = self.connections.get_mut(&stream).filter(|connection| !connection.closed)?;
        if self.changed.last() != Some(&stream) {
            self.changed.push(stream);
        }
        Some(connection)
    }

    /// Account for a DATA frame, and return whether its data is for an application.
    fn take_data(&mut self, stream: u32, length: u32, cost: u32, end: bool, now: Time) -> Result<bool, Fault> {
        let is_tunnel = !self.terms.is_hbone;
        let Some(connection) = self.live(stream) else { return Ok(false) };
        // No quota covers a request that has yet to be decided, so a tunnel's client must wait for its response.
        let is_early = matches!((&connection.stage, is_tunnel), (Stage::Requested(_), _) | (Stage::Asked(_), true));
        if connection.received_end || is_early {
            let code = if connection.received_end { code::STREAM_CLOSED } else { code::PROTOCOL_ERROR };
            self.reset(stream, code, now);
            return Ok(false);
        }
        connection.window.receive(cost)?;
        connection.window.consume(cost - length);
        connection.received_end = end;
        connection.closed = end && connection.sent_end;
        Ok(true)
    }

    fn take_request(&mut self, stream: u32, request: Request, end: bool, now: Time) -> Result<(), Fault> {
        if !self.lifetime.serves(stream) {
            self.session.send_reset(stream, code::REFUSED_STREAM);
            return Ok(());
        }
        let max_streams = lifetime::max_streams(&self.terms, Role::Server) as usize;
        if self.connections.len() >= max_streams {
            if self.connections.values().filter(|connection| !connection.closed).count() >= max_streams {
                return Err(Fault::Http2(code::PROTOCOL_ERROR, "it has opened too many streams"));
            }
            // The client has kept to the limit, but slow applications are still reading from streams that are over.
            self.drain(now);
            self.lifetime.stop_serving(&mut self.session, stream.saturating_sub(2), false);
            self.session.send_reset(stream, code::REFUSED_STREAM);
            return Ok(());
        }
        let (source_port, window) = (request.source_port, self.session.peer_initial_window());
        let mut connection = Connection::new(Stage::Asked(request.into()), 0, source_port, window, now);
        connection.received_end = end;
        self.connections.insert(stream, connection);
        self.watched.insert(stream);
        // A client can make and reset requests faster than the pod takes them from this queue.
        if self.needs_pod.len() >= 2 * max_streams {
            self.needs_pod.retain(|stream| self.connections.contains_key(stream));
        }
        self.needs_pod.push_back(stream);
        Ok(())
    }

    fn take_response(&mut self, stream: u32, response: Response, end: bool, now: Time) {
        let is_tunnel = !self.terms.is_hbone;
        let Some(connection) = self.live(stream) else { return };
        let Stage::Requested(syn) = &connection.stage else {
            return self.reset(stream, code::PROTOCOL_ERROR, now); // a CONNECT has no trailers
        };
        let syn = syn.clone();
        let (result, rebuff) = match response {
            Response { status: 100..200, .. } if !end => return,
            Response { status: 200..300, .. } => (ConnectResult::Connected, None),
            Response { silent: true, .. } => (ConnectResult::Silent, None),
            Response { status: message::BAD_GATEWAY, .. } if is_tunnel => {
                (ConnectResult::Unreachable, Some(Rebuff::Unreachable))
            }
            _ => (ConnectResult::Refused, Some(Rebuff::Refused)),
        };
        connection.received_end = end;
        self.lifetime.has_answered = true;
        self.record(stream, result, response.status, now);
        if result == ConnectResult::Connected {
            self.enter(stream, Stage::Answered(syn), now);
            self.needs_pod.push_back(stream);
        } else {
            self.turned_back.extend(rebuff.map(|rebuff| (*syn, rebuff)));
            self.reset(stream, code::CANCEL, now);
        }
    }

    fn take_reset(&mut self, stream: u32, code: u32, now: Time) -> Result<(), Fault> {
        // On a tunnel, CANCEL is a cut, which does not wait for the application to read what has come.
        let is_cut = code == code::CANCEL && !self.terms.is_hbone;
        let Some(connection) = self.connections.get_mut(&stream) else { return Ok(()) };
        match connection.stage {
            Stage::Requested(_) => self.give_back(stream, now),
            Stage::Asked(_) | Stage::Dialling => {
                self.remove(stream, now);
                if self.terms.is_hbone {
                    self.lifetime.count_peer_cancellation(now)?;
                }
            }
            _ if is_cut => drop(self.remove(stream, now)),
            _ => {
                connection.closed = true;
                self.changed.push(stream);
            }
        }
        Ok(())
    }

    fn change_send_window(&mut self, stream: u32, change: i64) -> Result<(), Fault> {
        let Some(connection) = self.live(stream) else { return Ok(()) };
        connection.send_window += change;
        if connection.send_window > MAX_31_BITS.into() {
            return Err(WINDOW_TOO_LARGE);
        }
        Ok(())
    }

    /// Drain. A client also gives up the requests that the server will not serve, so that they are made again.
    fn take_goaway(&mut self, last_served: u32, leaving: bool, now: Time) {
        self.drain(now);
        if leaving && !self.terms.is_hbone && !std::mem::replace(&mut self.lifetime.is_peer_leaving, true) {
            self.changed.extend(self.connections.keys());
        }
        let earlier = self.lifetime.last_served;
        if self.role() == Role::Client && self.lifetime.lower_last_served(last_served) {
            // Look at each stream once at most, however many GOAWAYs the server sends.
            let unserved = self.connections.range(last_served + 1..=earlier);
            let requested = unserved.filter(|(_, connection)| matches!(connection.stage, Stage::Requested(_)));
            for stream in requested.map(|(&stream, _)| stream).collect::<Vec<_>>() {
                self.give_back(stream, now);
            }
        }
    }
}
