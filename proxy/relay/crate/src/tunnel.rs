//! One end of a tunnel, which carries one connection after another.
//!
//! A tunnel acts in turns, and reads each socket at most once in a turn, so a busy one cannot starve the rest. Each
//! direction reads only when it has written all that it last read: a slow application slows its own peer through
//! TCP's window.

use std::io::IoSlice;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::fault::Fault;
use crate::frame::{self, Body, Frame, CONNECTED};
use crate::record::Role;
use crate::socket::Socket;
use crate::stream::{discard_front, Batch, Scratch, Stream, RECORDS_PER_CALL};

/// Years of traffic at any speed, and far from where adding to it overflows.
const MOST_TRAFFIC: u64 = 1 << 62;

/// Why a tunnel gets a turn.
pub enum Cause {
    /// For a client: ask for a connection.
    Open {
        port: u16,
    },
    /// For a server: say no to the connection that was asked for.
    Refuse {
        outcome: u8,
    },
    /// Relay the connection. A server answers that it is connected. With no application, it is reset at once.
    Carry(Option<OwnedFd>),
    /// It has just been adopted, and may have come with bytes.
    Start,
    /// It has just been imported. Its new owner is told again what the last one may have missed.
    Resume,
    Wire {
        readable: bool,
    },
    /// With `ending`, the application has sent its last byte, though that may not be read yet.
    Application {
        readable: bool,
        ending: bool,
    },
    /// A reset has taken too long.
    Overdue,
}

/// What a tunnel's owner must know.
#[derive(Debug, PartialEq)]
pub enum Event {
    Asked {
        port: u16,
    },
    Answered {
        outcome: u8,
    },
    /// The connection that was carried is over, and the tunnel can take another.
    Idle,
    Ended(Fault, Traffic),
}

/// The applications' bytes, over all of a tunnel's connections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Traffic {
    pub sent: u64,
    pub received: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    Idle,
    /// A client waits for the answer.
    Opening,
    /// The owner is to refuse or to carry, and frames wait for that.
    Deciding,
    Carrying {
        sent_end: bool,
        received_end: bool,
        application_gone: bool,
    },
    /// A server has yet to send DONE, or a client to receive it.
    WindingUp {
        after_reset: bool,
    },
}

/// All that there is to a tunnel but its sockets.
#[derive(Serialize, Deserialize)]
pub struct State {
    stream: Stream,
    phase: Phase,
    connection: u32,
    /// What the last OPEN said.
    asked_port: u16,
    /// Plaintext that has yet to be acted on.
    #[serde(with = "serde_bytes")]
    backlog: Vec<u8>,
    /// What is still to come of the current DATA frame.
    data_left: usize,
    traffic: Traffic,
}

pub struct Tunnel {
    pub(crate) state: State,
    pub(crate) wire: Socket,
    pub(crate) application: Option<Socket>,
    /// The backlog waits for the application or the owner, and not for more bytes.
    stalled: bool,
}

/// What a turn produces.
struct Output<'a> {
    batch: &'a mut Batch,
    tell: &'a mut dyn FnMut(Event),
}

impl State {
    pub fn new(stream: Stream) -> Self {
        let (connection, asked_port, backlog, data_left, traffic) = Default::default();
        Self { stream, phase: Phase::Idle, connection, asked_port, backlog, data_left, traffic }
    }

    /// Whether a tunnel could have come to this. An imported state need not be one that was exported.
    pub(crate) fn is_possible(&self) -> bool {
        self.stream.fits_buffers() && self.traffic.sent.max(self.traffic.received) < MOST_TRAFFIC
    }
}

impl Tunnel {
    pub fn new(state: State, wire: OwnedFd, application: Option<OwnedFd>) -> Self {
        Self { state, wire: Socket::new(wire), application: application.map(Socket::new), stalled: false }
    }

    pub fn phase(&self) -> Phase {
        self.state.phase
    }

    pub fn traffic(&self) -> Traffic {
        self.state.traffic
    }

    /// Whether it is waiting for the rest of a record or a frame.
    pub fn is_mid_frame(&self) -> bool {
        let State { stream, backlog, data_left, .. } = &self.state;
        !self.stalled && (stream.is_mid_record() || !backlog.is_empty() || *data_left > 0)
    }

    /// The step of a reset that is under way, if one is. Each gets only so long.
    pub fn reset_step(&self) -> Option<(u32, bool)> {
        match self.state.phase {
            Phase::Carrying { application_gone: true, .. } => Some((self.state.connection, false)),
            Phase::WindingUp { after_reset: true } => Some((self.state.connection, true)),
            _ => None,
        }
    }

    /// After a fault the tunnel must be dropped, which resets both its sockets.
    pub fn turn(&mut self, cause: Cause, scratch: &mut Scratch, tell: &mut dyn FnMut(Event)) -> Result<(), Fault> {
        let Scratch { batch, ciphertext, plaintext } = scratch;
        batch.clear();
        let out = &mut Output { batch, tell };
        let wire_readable = matches!(cause, Cause::Start | Cause::Resume | Cause::Wire { readable: true });
        self.respond(cause, out)?;

        self.take_backlog(out)?;
        if wire_readable && !self.stalled {
            let kept = self.state.backlog.len(); // the start of a frame
            plaintext[..kept].copy_from_slice(&self.state.backlog);
            let (count, result) = self.state.stream.receive(&self.wire, ciphertext, &mut plaintext[kept..]);
            let plaintext = &plaintext[..kept + count];
            self.state.backlog = plaintext[self.take_frames(plaintext, out)?..].to_vec();
            result?;
        }

        self.state.stream.send(out.batch, &self.wire)?;
        if matches!(self.state.phase, Phase::WindingUp { .. }) && self.is_server() && !self.state.stream.is_backed_up()
        {
            self.become_idle(out);
            self.take_backlog(out)?;
        }
        Ok(())
    }

    /// Tell an epoll what would let the tunnel go on. The application's token is one more than the wire's.
    pub fn wait(&mut self, epoll: &Arc<OwnedFd>, token: u64) -> Result<(), Fault> {
        let (backed_up, wants_data) = (self.state.stream.is_backed_up(), self.wants_data());
        self.wire.wait_for(epoll, token, !self.stalled, backed_up)?;
        if let Some(application) = &mut self.application {
            application.wait_for(epoll, token + 1, wants_data, self.stalled)?;
        }
        Ok(())
    }

    /// End an idle tunnel with no reset.
    pub fn close(self) {
        self.wire.finish();
    }

    fn respond(&mut self, cause: Cause, out: &mut Output) -> Result<(), Fault> {
        match (cause, self.state.phase, self.state.stream.role()) {
            (Cause::Open { port }, Phase::Idle, Role::Client) if self.state.connection < u32::MAX => {
                self.state.connection += 1;
                self.state.phase = Phase::Opening;
                self.queue(Body::Open { port }, out)
            }
            (Cause::Refuse { outcome }, Phase::Deciding, Role::Server) if outcome != CONNECTED => {
                self.state.phase = Phase::Idle;
                self.queue(Body::Answer { outcome }, out)
            }
            (Cause::Carry(application), Phase::Deciding, role) => {
                self.application = application.map(Socket::new);
                self.state.phase = Phase::Carrying { sent_end: false, received_end: false, application_gone: false };
                if role == Role::Server {
                    self.queue(Body::Answer { outcome: CONNECTED }, out)?;
                }
                if self.application.is_none() {
                    self.reset(out)?;
                }
                Ok(())
            }
            (Cause::Open { .. } | Cause::Refuse { .. } | Cause::Carry(_), ..) => {
                Err(Fault::Internal("the tunnel cannot do that now"))
            }
            (Cause::Resume, Phase::Opening | Phase::Deciding, Role::Client) => {
                Err(Fault::Internal("no one is waiting for this connection"))
            }
            (Cause::Resume, phase @ (Phase::Idle | Phase::Deciding), _) => {
                (out.tell)(Event::Idle);
                if phase == Phase::Deciding {
                    (out.tell)(Event::Asked { port: self.state.asked_port });
                }
                self.state.stream.send_backlog(&self.wire)
            }
            (Cause::Start | Cause::Resume | Cause::Wire { .. }, ..) => self.state.stream.send_backlog(&self.wire),
            (Cause::Application { readable: true, ending }, ..) if self.wants_data() => {
                self.read_application(ending, out)
            }
            (Cause::Application { .. }, ..) => Ok(()),
            (Cause::Overdue, Phase::Carrying { .. }, _) => self.reset(out),
            (Cause::Overdue, ..) => Err(Fault::Unfinished),
        }
    }

    fn wants_data(&self) -> bool {
        matches!(self.state.phase, Phase::Carrying { sent_end: false, .. }) && !self.state.stream.is_backed_up()
    }

    fn read_application(&mut self, ending: bool, out: &mut Output) -> Result<(), Fault> {
        let (Some(application), Phase::Carrying { sent_end, application_gone, .. }) =
            (&self.application, &mut self.state.phase)
        else {
            return Ok(());
        };
        let at_end = match self.state.stream.queue_data(out.batch, self.state.connection, application)? {
            Ok(Some(count @ 1..)) => {
                self.state.traffic.sent += count as u64;
                // Found now, the end shares a packet with the last data.
                if ending {
                    application.is_at_end()
                } else {
                    Ok(false)
                }
            }
            read => read.map(|count| count == Some(0)),
        };
        match at_end {
            Ok(false) => Ok(()),
            // Once a write has taken the socket's error, its reset reads like an end.
            Ok(true) if !*application_gone => {
                *sent_end = true;
                self.queue(Body::End, out)?;
                self.wind_up_if_over(out)
            }
            Ok(true) | Err(_) => self.reset(out),
        }
    }

    fn take_backlog(&mut self, out: &mut Output) -> Result<(), Fault> {
        let mut backlog = std::mem::take(&mut self.state.backlog);
        let taken = self.take_frames(&backlog, out)?;
        discard_front(&mut backlog, taken);
        self.state.backlog = backlog;
        Ok(())
    }

    /// Act on plaintext for as long as that is possible, and return how much of it is done with.
    fn take_frames(&mut self, plaintext: &[u8], out: &mut Output) -> Result<usize, Fault> {
        // One write covers several frames, so it runs ahead of the parsing.
        let (mut rest, mut delivered) = (plaintext, 0);
        self.stalled = false;
        while !rest.is_empty() && !self.stalled {
            if self.state.data_left > 0 {
                if delivered == 0 {
                    delivered = self.deliver(rest, out)?;
                }
                let count = delivered.min(self.state.data_left);
                (rest, delivered) = (&rest[count..], delivered - count);
                self.state.data_left -= count;
                self.stalled = count == 0;
            } else if self.frames_wait() {
                self.stalled = true;
            } else if let Some((frame, after)) = Frame::parse(rest)? {
                self.take_frame(frame, out)?;
                rest = after;
            } else {
                break;
            }
        }
        Ok(plaintext.len() - rest.len())
    }

    fn frames_wait(&self) -> bool {
        match self.state.phase {
            Phase::Deciding => true,
            Phase::WindingUp { .. } => self.is_server(),
            // Or a client that keeps asking and never reads would fill memory with answers.
            Phase::Idle => self.is_server() && self.state.stream.is_backed_up(),
            _ => false,
        }
    }

    fn take_frame(&mut self, frame: Frame, out: &mut Output) -> Result<(), Fault> {
        let (is_server, current) = (self.is_server(), self.state.connection);
        let is_current = frame.connection == current;
        // The peer may have sent more of a connection before it learnt that the connection was over.
        let is_late = match self.state.phase {
            Phase::WindingUp { .. } => is_current,
            Phase::Idle => is_server && (1..=current).contains(&frame.connection),
            _ => false,
        };
        if let Body::Data { length } = frame.body {
            self.state.data_left = length.into();
        }
        match (frame.body, &mut self.state.phase) {
            (Body::Data { .. } | Body::End | Body::Reset, _) if is_late => {}
            (Body::Open { port }, Phase::Idle) if is_server && current.checked_add(1) == Some(frame.connection) => {
                (self.state.connection, self.state.phase) = (frame.connection, Phase::Deciding);
                self.state.asked_port = port;
                (out.tell)(Event::Asked { port });
            }
            _ if !is_current => return Err(Fault::OutOfTurn(frame)),
            (Body::Answer { outcome }, Phase::Opening) => {
                self.state.phase = if outcome == CONNECTED { Phase::Deciding } else { Phase::Idle };
                (out.tell)(Event::Answered { outcome });
            }
            (Body::Data { .. }, Phase::Carrying { received_end: false, .. }) => {}
            (Body::End, Phase::Carrying { received_end: received_end @ false, application_gone, .. }) => {
                *received_end = true;
                *application_gone |= self.application.as_ref().is_none_or(|socket| socket.send_end().is_err());
                self.wind_up_if_over(out)?;
            }
            (Body::Reset, Phase::Carrying { .. }) => self.wind_up(true, out)?,
            (Body::Done, Phase::WindingUp { .. }) => self.become_idle(out),
            _ => return Err(Fault::OutOfTurn(frame)),
        }
        Ok(())
    }

    /// Write the data that `plaintext` begins with, or drop it if no one will read it. Returns how much is gone.
    fn deliver(&mut self, plaintext: &[u8], out: &mut Output) -> Result<usize, Fault> {
        let State { phase, data_left, connection, traffic, .. } = &mut self.state;
        let unwanted = plaintext.len().min(*data_left);
        let (Some(application), Phase::Carrying { application_gone: gone @ false, .. }) = (&self.application, phase)
        else {
            return Ok(unwanted);
        };
        let mut pieces = [IoSlice::new(&[]); 2 * RECORDS_PER_CALL];
        let payloads = frame::payloads(plaintext, *data_left, *connection);
        let count = pieces.iter_mut().zip(payloads).map(|(piece, payload)| *piece = IoSlice::new(payload)).count();
        if let Ok(written) = application.send(&pieces[..count]) {
            traffic.received += written as u64;
            return Ok(written);
        }
        // What it wrote before it went, such as an error page, still gets its chance to go ahead of the reset.
        *gone = true;
        self.wind_up_if_over(out)?;
        Ok(unwanted)
    }

    fn wind_up_if_over(&mut self, out: &mut Output) -> Result<(), Fault> {
        match self.state.phase {
            Phase::Carrying { sent_end: true, application_gone: true, .. } => self.reset(out),
            Phase::Carrying { sent_end: true, received_end: true, .. } => self.wind_up(false, out),
            _ => Ok(()),
        }
    }

    fn reset(&mut self, out: &mut Output) -> Result<(), Fault> {
        self.queue(Body::Reset, out)?;
        self.wind_up(true, out)
    }

    fn wind_up(&mut self, after_reset: bool, out: &mut Output) -> Result<(), Fault> {
        self.state.phase = Phase::WindingUp { after_reset };
        match self.application.take() {
            Some(application) if !after_reset => application.finish(),
            application => drop(application),
        }
        if self.is_server() {
            self.queue(Body::Done, out)?;
        }
        Ok(())
    }

    fn become_idle(&mut self, out: &mut Output) {
        self.state.phase = Phase::Idle;
        (out.tell)(Event::Idle);
    }

    fn queue(&mut self, body: Body, out: &mut Output) -> Result<(), Fault> {
        self.state.stream.queue(out.batch, Frame { body, connection: self.state.connection })
    }

    fn is_server(&self) -> bool {
        self.state.stream.role() == Role::Server
    }
}
