//! A tunnel on socket pairs, with the fuzzer as its peer, its owner and its applications.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use relay::fault::Fault;
use relay::record::{Opened, Role, FULL_CONTENT, RECORDS_PER_KEY};
use relay::stream::{Scratch, Stream};
use relay::tunnel::{Event, Phase, State, Trigger, Tunnel};

use super::choices::Choices;
use super::peer::{Peer, DATA, HANDSHAKE};

/// Keeps a run short, and under the limit on KeyUpdates in one read.
pub const MAX_STEPS: usize = 48;

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

/// All that can be seen from outside. The applications' bytes are by connection.
#[derive(Debug, Default, PartialEq)]
pub struct Transcript {
    pub events: Vec<Event>,
    pub from_peer: Vec<u8>,
    pub to_peer: Vec<u8>,
    pub from_application: BTreeMap<u32, Vec<u8>>,
    pub to_application: BTreeMap<u32, Vec<u8>>,
}

pub struct Rig {
    pub role: Role,
    pub connection: u32,
    pub seen: Transcript,
    peer: Peer,
    wire: UnixStream,
    unsent: Vec<u8>,
    unopened: Vec<u8>,
    application: Option<(u32, UnixStream)>,
}

impl Rig {
    pub fn new(choices: &mut Choices) -> (Self, Tunnel) {
        let role = choices.one_of(&[Role::Client, Role::Server]);
        let (peer, records) = Peer::facing(role, choices.one_of(&[RECORDS_PER_KEY, 3]));
        let (wire, theirs) = narrow_pair();
        let (seen, unsent, unopened, application) = Default::default();
        let tunnel = Tunnel::new(State::new(Stream::new(records, Vec::new())), theirs, None);
        (Self { role, connection: 0, seen, peer, wire, unsent, unopened, application }, tunnel)
    }

    pub fn step(&mut self, tunnel: &mut Tunnel, choices: &mut Choices) -> Result<(), Fault> {
        let mut trigger = Trigger::Wire { readable: true };
        match choices.below(16) {
            0..=3 => trigger = self.advance(tunnel.phase(), choices),
            4 | 5 => {
                let bytes = filler(choices);
                if let Some((number, socket)) = &mut self.application {
                    let count = socket.write(&bytes).unwrap_or(0);
                    self.seen.from_application.entry(*number).or_default().extend(&bytes[..count]);
                }
                trigger = Trigger::Application { readable: true, ending: choices.below(2) == 1 };
            }
            6 => self.read_application(),
            7 => self.read_wire(),
            8 => {
                if let Some((_, socket)) = &self.application {
                    socket.shutdown(choices.one_of(&[Shutdown::Write, Shutdown::Read, Shutdown::Both])).unwrap();
                }
                trigger = Trigger::Application { readable: true, ending: true };
            }
            9 | 10 => self.say(choices.one_of(&[4, 5]), self.connection, &[], choices),
            11 if tunnel.reset_step().is_some() => trigger = Trigger::ResetTimeout,
            12 => {
                self.unsent.extend(self.peer.seal(&[24, 0, 0, 1, choices.one_of(&[0, 1]), HANDSHAKE]));
                self.peer.key.update().unwrap();
            }
            13 => {
                let (kind, length) = choices.one_of(&[(1, 2), (2, 1), (3, 5), (4, 0), (5, 0), (6, 0)]);
                let number = self.connection.wrapping_add_signed(choices.one_of(&[0, -1, 1, 2]));
                self.say(kind, number, &vec![choices.byte(); length], choices);
            }
            14 => self.send(choices.some_bytes(), FULL_CONTENT),
            _ => {}
        }
        self.write_wire(choices.one_of(&[usize::MAX, usize::MAX, usize::MAX, 3, 30]));
        self.turn(tunnel, trigger)
    }

    /// Let everything move that can.
    pub fn settle(&mut self, tunnel: &mut Tunnel) -> Result<(), Fault> {
        loop {
            let before = (self.unsent.len(), self.unopened.len(), self.seen.to_peer.len(), tunnel.traffic());
            // One round may only make room in a buffer, which the next round then fills.
            for _ in 0..3 {
                self.write_wire(usize::MAX);
                self.turn(tunnel, Trigger::Wire { readable: true })?;
                self.turn(tunnel, Trigger::Application { readable: true, ending: false })?;
                self.read_wire();
                self.read_application();
            }
            if before == (self.unsent.len(), self.unopened.len(), self.seen.to_peer.len(), tunnel.traffic()) {
                return Ok(());
            }
        }
    }

    pub fn turn(&mut self, tunnel: &mut Tunnel, trigger: Trigger) -> Result<(), Fault> {
        SCRATCH.with_borrow_mut(|scratch| {
            tunnel.turn(trigger, scratch, &mut |event| {
                self.connection += u32::from(matches!(event, Event::Asked { .. }));
                self.seen.events.push(event);
            })
        })
    }

    pub fn read_wire(&mut self) {
        let _ = self.wire.read_to_end(&mut self.unopened); // it keeps what it read before it would block
        let (mut out, mut opened) = (vec![0; self.unopened.len()], Opened::default());
        self.peer.records.open(&self.unopened, &mut out, &mut opened).expect("the tunnel's records are sound");
        self.seen.to_peer.extend(&out[..opened.plaintext]);
        self.unopened.drain(..opened.ciphertext);
    }

    pub fn read_application(&mut self) {
        if let Some((number, socket)) = &mut self.application {
            let _ = socket.read_to_end(self.seen.to_application.entry(*number).or_default());
        }
    }

    /// What an honest peer or owner would do next, so that inputs get deep into the protocol.
    fn advance(&mut self, phase: Phase, choices: &mut Choices) -> Trigger {
        match (phase, self.role) {
            (Phase::Idle, Role::Client) => {
                self.connection += 1;
                return Trigger::Open { port: 80 };
            }
            (Phase::Idle, Role::Server) => self.say(1, self.connection + 1, &[0, 80], choices),
            (Phase::Opening, _) => self.say(2, self.connection, &[choices.one_of(&[0, 0, 0, 1])], choices),
            (Phase::Deciding, role) => match choices.below(8) {
                6 if role == Role::Server => return Trigger::Refuse { outcome: 1 },
                7 => return Trigger::Carry(None),
                _ => {
                    self.read_application();
                    let (ours, theirs) = narrow_pair();
                    self.application = Some((self.connection, ours));
                    return Trigger::Carry(Some(theirs));
                }
            },
            (Phase::Carrying { .. }, _) => self.say(3, self.connection, &filler(choices), choices),
            (Phase::WindingUp { .. }, Role::Client) => self.say(6, self.connection, &[], choices),
            (Phase::WindingUp { .. }, Role::Server) => self.read_wire(),
        }
        Trigger::Wire { readable: true }
    }

    fn say(&mut self, kind: u8, connection: u32, payload: &[u8], choices: &mut Choices) {
        let frame = [&[kind][..], &connection.to_be_bytes(), &(payload.len() as u16).to_be_bytes(), payload].concat();
        self.send(&frame, choices.one_of(&[FULL_CONTENT, 1 + frame.len() / 2, 1 + frame.len() / 8]).min(FULL_CONTENT));
    }

    fn send(&mut self, plaintext: &[u8], per_record: usize) {
        self.seen.from_peer.extend(plaintext);
        for content in plaintext.chunks(per_record) {
            self.unsent.extend(self.peer.seal(&[content, &[DATA]].concat()));
        }
    }

    fn write_wire(&mut self, limit: usize) {
        let count = self.wire.write(&self.unsent[..limit.min(self.unsent.len())]).unwrap_or(0);
        self.unsent.drain(..count);
    }
}

pub fn filler(choices: &mut Choices) -> Vec<u8> {
    let (length, start) = (choices.one_of(&[1, 2, 9, 300, 7, 16_377, 16_378, 65_535]), choices.byte());
    let mut bytes = (0..251).map(|byte| byte ^ start).collect::<Vec<u8>>().repeat(length / 251 + 1);
    bytes.truncate(length);
    bytes
}

/// A socket pair: our end, and the tunnel's, which has a small send buffer so that it soon fills.
fn narrow_pair() -> (UnixStream, OwnedFd) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    ours.set_nonblocking(true).unwrap();
    rustix::net::sockopt::set_socket_send_buffer_size(&theirs, 4096).unwrap();
    (ours, theirs.into())
}
