//! Whatever its peer, its applications and its agent do, and however often it is handed over, a link:
//!
//! - gives each side its own bytes in order, and a clean end only after all of them
//! - holds nothing back, and lets its worker sleep
//! - sends only frames that HTTP/2 allows
//! - reports the end of each connection once

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use relay::http2::frame::{self, code, MAX_31_BITS};
use relay::http2::message::{self, Response};
use relay::http2::session::INITIAL_WINDOW;
use relay::link::Stage;
use relay::record::{Role, RECORDS_PER_KEY};
use relay::socket::Socket;
use rustix::io::Errno;
use rustix::net::sockopt;

use super::choices::Choices;
use super::driver::{Driver, PORT};
use super::rig::{filler, MAX_STEPS};
use super::script::{frames, narrow_pair, number, Script};

const PADDED: u8 = 0x8;
const INITIAL_WINDOW_SIZE: [u8; 2] = [0, 4];
/// More than the applications can write in one run.
const AMPLE_CREDIT: u32 = 1 << 24;

/// What has gone one way on a stream.
#[derive(Clone, Default)]
struct Direction {
    bytes: Vec<u8>,
    has_ended: bool,
}

struct Application {
    socket: UnixStream,
    /// A Unix socket cannot be reset. So this keeps the link's end open, and its linger time tells how that was closed.
    links_end: UnixStream,
    written: Direction,
    read: Direction,
    /// It has shut down its own reading, which looks like the end of the stream.
    is_deaf: bool,
}

struct Run {
    script: Script,
    driver: Driver,
    applications: BTreeMap<u32, Application>,
    last_stream: u32,
    /// The connections that an agent would have counted.
    begun: u32,
}

pub fn check(bytes: &[u8]) -> &'static str {
    let choices = &mut Choices(bytes);
    let (role, is_hbone) = (choices.one_of(&[Role::Client, Role::Server]), choices.below(2) == 1);
    let (script, driver) = Script::facing(role, is_hbone, choices.one_of(&[RECORDS_PER_KEY, 3]));
    let mut run = Run { script, driver, applications: BTreeMap::new(), last_stream: 0, begun: 0 };
    run.script.say(frame::SETTINGS, 0, 0, &[]);
    run.script.exchange(&mut run.driver);
    run.open(choices);
    for _ in 0..MAX_STEPS {
        if choices.remain() {
            run.step(choices);
        }
    }
    run.finish()
}

impl Run {
    fn step(&mut self, choices: &mut Choices) {
        let stream = self.last_stream.saturating_sub(choices.one_of(&[0, 0, 2, 4])).max(1);
        match choices.below(16) {
            0 => self.open(choices),
            1 | 2 => self.send_data(stream, choices),
            3..=5 => self.applications.get_mut(&stream).into_iter().for_each(|each| each.act(choices)),
            6 => self.script.read(),
            7 => self.driver.hand_over(),
            8 => self.begin(choices),
            9 => self.serve(choices),
            10 | 11 => self.send_control(stream, choices),
            12 => self.driver.wait(Duration::from_millis(choices.one_of(&[500, 1500, 11_000, 31_000]))),
            13 => self.command(stream, choices),
            14 => match choices.below(8) {
                0 => self.script.send(choices.some_bytes()),
                1..=3 => self.script.update_key(choices.below(2) == 1),
                _ => self.script.say(choices.below(11) as u8, choices.byte(), stream, choices.some_bytes()),
            },
            _ => drop(self.script.exchange(&mut self.driver)),
        }
        self.script.write(choices.one_of(&[usize::MAX, usize::MAX, usize::MAX, 3, 30]));
        self.driver.turn();

        let link = &self.driver.link;
        let open = link.connections().values().filter(|each| !matches!(each.stage, Stage::Asked(_))).count();
        assert_eq!(self.begun - link.tally.closed, open as u32, "the agent's count of connections is wrong");
    }

    /// All the steps of a new connection, so that inputs get deep into the protocol.
    fn open(&mut self, choices: &mut Choices) {
        self.begin(choices);
        self.script.exchange(&mut self.driver);
        self.serve(choices);
    }

    /// A request from whichever end is the client, and the peer's response if that is the link.
    fn begin(&mut self, choices: &mut Choices) {
        if self.driver.link.role() == Role::Server {
            self.last_stream = (self.last_stream + 1) | 1;
            self.script.request(self.last_stream);
        } else if self.driver.link.capacity(self.driver.now) > 0 {
            (self.last_stream, self.begun) = (self.driver.request(), self.begun + 1);
            let status = choices.one_of(&[200, 200, 200, 200, 200, 200, 100, 503]);
            let block = Response { status, silent: false }.encode();
            self.script.say(frame::HEADERS, frame::END_HEADERS, self.last_stream, &block);
        }
    }

    /// What the link's pod would do.
    fn serve(&mut self, choices: &mut Choices) {
        let (link, now) = (&mut self.driver.link, self.driver.now);
        while let Some(stream) = link.needs_pod.pop_front() {
            let Some(connection) = link.connections().get(&stream) else { continue };
            let mut socket = || {
                let (application, socket) = Application::new();
                self.applications.insert(stream, application);
                socket
            };
            match (&connection.stage, choices.below(16)) {
                (Stage::Asked(_), 15) => link.turn_away(stream, now),
                (Stage::Asked(_), 14) => link.refuse(stream, Response { status: 401, silent: true }, now),
                (Stage::Asked(_), choice) => {
                    self.begun += 1;
                    link.admit(stream, PORT, if choice == 13 { Err(Errno::CONNREFUSED) } else { Ok(socket()) }, now);
                }
                (Stage::Answered(_), choice) => {
                    link.note_steered(stream, now);
                    if choice < 15 {
                        link.take_accepted(stream, socket(), now);
                    }
                }
                _ => {}
            }
        }
    }

    fn send_data(&mut self, stream: u32, choices: &mut Choices) {
        let mut data = filler(choices);
        data.truncate(30_000);
        match choices.below(8) {
            7 => self.script.say(frame::DATA, frame::END_STREAM, stream, &[]),
            6 => self.script.say(frame::DATA, frame::END_STREAM, stream, &data),
            5 => self.script.say(frame::DATA, PADDED, stream, &[&[9], &data[..], &[0; 9]].concat()),
            _ => self.script.say(frame::DATA, 0, stream, &data),
        }
    }

    fn send_control(&mut self, stream: u32, choices: &mut Choices) {
        let amount = choices.one_of(&[1, 100, 70_000, 70_000, 1 << 20, 1 << 20, 0, MAX_31_BITS]).to_be_bytes();
        let error = choices.one_of(&[code::NO_ERROR, code::CONNECT_ERROR, code::CANCEL, code::REFUSED_STREAM]);
        match choices.below(8) {
            0 => self.script.say(frame::WINDOW_UPDATE, 0, stream, &amount),
            1 => self.script.say(frame::WINDOW_UPDATE, 0, 0, &amount),
            2 => self.script.say(frame::SETTINGS, 0, 0, &[&INITIAL_WINDOW_SIZE[..], &amount].concat()),
            3 | 4 => self.script.say(frame::RST_STREAM, 0, stream, &error.to_be_bytes()),
            5 => self.script.say(frame::PING, 0, 0, &[7; 8]),
            6 => self.script.say(frame::SETTINGS, frame::ACK, 0, &[]),
            _ => {
                let last = choices.one_of(&[MAX_31_BITS, stream, 0]).to_be_bytes();
                let debug_data = choices.one_of(&[&b""[..], b"leaving"]);
                self.script.say(frame::GOAWAY, 0, 0, &[&last[..], &[0; 4], debug_data].concat());
            }
        }
    }

    fn command(&mut self, stream: u32, choices: &mut Choices) {
        let (link, now, spare_complete) = (&mut self.driver.link, self.driver.now, choices.below(2) == 1);
        match choices.below(8) {
            0 => link.drain(now),
            1 | 2 => link.leave(now),
            3 => link.forget_agent(),
            4 => link.abort(spare_complete, now),
            5 => drop(link.cut(PORT, spare_complete, now)),
            _ if link.connections().get(&stream).is_some_and(|each| each.syn().is_some()) => link.cancel(stream, now),
            _ => {}
        }
    }

    fn finish(mut self) -> &'static str {
        for stream in self.applications.keys().chain(&[0]) {
            self.script.say(frame::WINDOW_UPDATE, 0, *stream, &AMPLE_CREDIT.to_be_bytes());
        }
        let marker = *b"the end.";
        self.script.say(frame::PING, 0, 0, &marker);
        loop {
            self.applications.values_mut().for_each(Application::read);
            if !self.script.exchange(&mut self.driver) {
                break;
            }
        }
        self.applications.values_mut().for_each(Application::read);
        let has_read_all = frames(&self.script.received).any(|frame| frame.payload == marker);

        check_frames(&self.script, self.driver.link.role());
        for (&stream, application) in &self.applications {
            let (from_peer, to_peer) = (direction(&self.script.sent, stream), direction(&self.script.received, stream));
            let was_reset = |bytes| frames(bytes).any(|each| (each.kind, each.stream) == (frame::RST_STREAM, stream));
            let is_flowing = has_read_all
                && !application.is_deaf
                && !was_reset(&self.script.sent)
                && self.driver.link.connections().contains_key(&stream)
                && self.driver.link.status(self.driver.now).failure.is_none();
            for (given, passed_on) in [(&from_peer, &application.read), (&application.written, &to_peer)] {
                let is_whole = given.bytes == passed_on.bytes && given.has_ended == passed_on.has_ended;
                assert!(given.bytes.starts_with(&passed_on.bytes), "stream {stream} has bytes that are not its own");
                assert!(is_whole || !passed_on.has_ended, "stream {stream} is cut short, and ends cleanly");
                assert!(is_whole || !is_flowing, "stream {stream} is held back");
            }
        }

        let (link, now) = (&mut self.driver.link, self.driver.now);
        let has_failed = link.status(now).failure.is_some();
        link.abort(false, now);
        assert!(link.has_ended() && link.growth() == 0 && link.tally.closed == self.begun);
        match (has_failed, self.applications.values().any(|each| each.read.has_ended)) {
            (true, _) => "failed",
            (false, true) => "ended a stream",
            (false, false) => "ended none",
        }
    }
}

impl Application {
    /// An application, and the link's socket to it.
    fn new() -> (Self, Socket) {
        let (socket, links_end) = narrow_pair();
        sockopt::set_socket_linger(&links_end, Some(Duration::ZERO)).unwrap();
        let given = Socket::new(links_end.try_clone().unwrap().into());
        (Self { socket, links_end, written: Direction::default(), read: Direction::default(), is_deaf: false }, given)
    }

    fn act(&mut self, choices: &mut Choices) {
        match choices.below(8) {
            0..=3 => {
                let bytes = filler(choices);
                let count = self.socket.write(&bytes).unwrap_or(0);
                self.written.bytes.extend(&bytes[..count]);
            }
            4..=6 => self.read(),
            _ => {
                let how = choices.one_of(&[Shutdown::Write, Shutdown::Write, Shutdown::Read, Shutdown::Both]);
                self.socket.shutdown(how).unwrap();
                self.written.has_ended |= how != Shutdown::Read;
                self.is_deaf |= how != Shutdown::Write;
            }
        }
    }

    fn read(&mut self) {
        let has_read_end = self.socket.read_to_end(&mut self.read.bytes).is_ok() && !self.is_deaf;
        self.read.has_ended |= has_read_end || sockopt::socket_linger(&self.links_end).unwrap().is_none();
    }
}

/// What these frames carry on a stream, until they end it or reset it.
fn direction(bytes: &[u8], stream: u32) -> Direction {
    let mut carried = Direction::default();
    for frame in frames(bytes).filter(|frame| frame.stream == stream) {
        match frame.kind {
            frame::DATA => carried.bytes.extend(frame.content().unwrap_or_default()),
            frame::HEADERS => {}
            frame::RST_STREAM => break,
            _ => continue,
        }
        carried.has_ended = frame.has(frame::END_STREAM);
        if carried.has_ended {
            break;
        }
    }
    carried
}

/// Check the order of the link's frames, and that its DATA is within the most that the peer can have allowed.
fn check_frames(script: &Script, role: Role) {
    let (mut credit, mut initial_window) = (BTreeMap::<u32, u64>::new(), INITIAL_WINDOW);
    for frame in frames(&script.sent) {
        match (frame.kind, frame.payload.len()) {
            (frame::WINDOW_UPDATE, 4) => *credit.entry(frame.stream).or_default() += u64::from(number(frame.payload)),
            (frame::SETTINGS, _) => {
                let settings = frame.payload.chunks_exact(6).filter_map(|each| each.strip_prefix(&INITIAL_WINDOW_SIZE));
                initial_window = settings.map(number).fold(initial_window, u32::max);
            }
            _ => {}
        }
    }

    let (mut begun, mut ended, mut reset) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
    let (mut spent, mut last_served) = (BTreeMap::<u32, u64>::new(), MAX_31_BITS);
    for (index, frame) in frames(&script.received).enumerate() {
        let stream = frame.stream;
        assert!(index > 0 || frame.kind == frame::SETTINGS);
        assert!(frame.payload.len() <= 1 << 14 && !reset.contains(&stream));
        match frame.kind {
            frame::HEADERS => {
                let is_ok = frame.payload.ends_with(&Response { status: message::OK, silent: false }.encode());
                assert!(begun.insert(stream) && frame.has(frame::END_STREAM) == (role == Role::Server && !is_ok));
            }
            frame::DATA => {
                assert!(begun.contains(&stream) && !ended.contains(&stream));
                ended.extend(frame.has(frame::END_STREAM).then_some(stream));
                for (each, window) in [(0, INITIAL_WINDOW), (stream, initial_window)] {
                    *spent.entry(each).or_default() += frame.payload.len() as u64;
                    assert!(spent[&each] <= u64::from(window) + credit.get(&each).unwrap_or(&0));
                }
            }
            frame::RST_STREAM => assert!(stream != 0 && reset.insert(stream)),
            frame::WINDOW_UPDATE => assert_ne!(number(frame.payload), 0),
            frame::GOAWAY => {
                let last = number(frame.payload);
                assert!(last <= last_served && (last == 0 || (last % 2 == 1 && role == Role::Server)));
                last_served = last;
            }
            kind => assert!(kind == frame::SETTINGS || kind == frame::PING),
        }
    }
}
