//! Two links, with a simulated path between them. The applications are on loopback TCP, so that resets can be seen.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use relay::clock::Time;
use relay::http2::message::Response;
use relay::keys::{Suite, TrafficKey};
use relay::link::report::Outcome;
use relay::link::{Rebuff, WINDOW_BUDGET};
use relay::record::{Records, Role};
use relay::socket::Socket;
use rustix::io::Errno;
use rustix::net::sockopt;

use crate::properties::driver::{Driver, PORT};

const STEP: Duration = Duration::from_millis(1);
/// The path carries 1 Gbit/s each way.
const BYTES_PER_STEP: usize = 125_000;
const ROUND_TRIP_STEPS: u32 = 20;

/// One direction of the path.
struct Lane {
    from: UnixStream,
    to: UnixStream,
    delay: Duration,
    /// What waits for the path, which is kept to a few steps' worth.
    queued: Vec<u8>,
    /// What is on its way, and when it arrives. Empty bytes are the end of the stream.
    in_flight: VecDeque<(Time, Vec<u8>)>,
}

impl Lane {
    fn take(&mut self, now: Time) {
        let room = 4 * BYTES_PER_STEP - self.queued.len();
        let has_ended = (&self.from).take(room as u64).read_to_end(&mut self.queued).is_ok();
        let bytes: Vec<_> = self.queued.drain(..self.queued.len().min(BYTES_PER_STEP)).collect();
        if has_ended || !bytes.is_empty() {
            self.in_flight.push_back((now + self.delay, bytes));
        }
    }

    fn deliver(&mut self, now: Time) {
        while let Some((_, bytes)) = self.in_flight.front_mut().filter(|(arrival, _)| *arrival <= now) {
            if bytes.is_empty() {
                let _ = self.to.shutdown(Shutdown::Write);
            } else {
                let Ok(count) = self.to.write(bytes) else { return };
                bytes.drain(..count);
            }
            if bytes.is_empty() {
                self.in_flight.pop_front();
            }
        }
    }
}

struct Pair {
    client: Driver,
    server: Driver,
    lanes: [Lane; 2],
}

impl Pair {
    fn new(round_trip_steps: u32) -> Self {
        let key = |fill| TrafficKey::new(Suite::Aes128Gcm, vec![fill; 32].into()).unwrap();
        let [(client, near), (server, far)] = [(Role::Client, 1, 2), (Role::Server, 2, 1)].map(|(role, own, other)| {
            let (wire, path) = UnixStream::pair().unwrap();
            path.set_nonblocking(true).unwrap();
            (Driver::new(Records::new(role, key(own), key(other), 100), wire.into(), false), path)
        });
        let lanes = [(&near, &far), (&far, &near)].map(|(from, to)| Lane {
            from: from.try_clone().unwrap(),
            to: to.try_clone().unwrap(),
            delay: STEP * round_trip_steps / 2,
            queued: Vec::new(),
            in_flight: VecDeque::new(),
        });
        let mut pair = Self { client, server, lanes };
        pair.until(|pair| pair.client.link.capacity(pair.client.now) > 0);
        pair
    }

    fn step(&mut self) {
        let now = self.client.now + STEP;
        self.lanes.iter_mut().for_each(|lane| lane.deliver(now));
        for end in [&mut self.client, &mut self.server] {
            end.now = now;
            end.run();
        }
        self.lanes.iter_mut().for_each(|lane| lane.take(now));
    }

    fn until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        for step in 0..5000 {
            if is_done(self) {
                return;
            }
            self.step();
            if step % 100 == 99 {
                self.client.link.tick(true, self.client.now);
                self.server.link.tick(true, self.server.now);
            }
            if step > 1000 {
                std::thread::sleep(STEP); // the applications' TCP is on the real clock
            }
        }
        panic!("the links are stuck");
    }

    /// Make a request, and return its stream once the server has it.
    fn ask(&mut self) -> u32 {
        let stream = self.client.request();
        self.until(|pair| pair.server.link.needs_pod.pop_front() == Some(stream));
        stream
    }

    /// Open a connection between these two sockets.
    fn join(&mut self, near: impl Into<OwnedFd>, far: impl Into<OwnedFd>) {
        let stream = self.ask();
        self.server.link.admit(stream, PORT, Ok(Socket::new(far.into())), self.server.now);
        self.until(|pair| pair.client.link.needs_pod.pop_front() == Some(stream));
        self.client.link.take_accepted(stream, Socket::new(near.into()), self.client.now);
    }

    /// The client and the server application of a new connection.
    fn connect(&mut self) -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let [(client, near), (server, far)] = [(); 2].map(|()| {
            let application = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let (accepted, _) = listener.accept().unwrap();
            application.set_nonblocking(true).unwrap();
            sockopt::set_socket_linger(&accepted, Some(Duration::ZERO)).unwrap();
            sockopt::set_socket_send_buffer_size(&accepted, 64 << 10).unwrap();
            [&application, &accepted].iter().for_each(|socket| socket.set_nodelay(true).unwrap());
            (application, accepted)
        });
        self.join(near, far);
        (client, server)
    }

    /// The same on Unix sockets, which have no timers, so that only the simulated clock counts.
    fn connect_untimed(&mut self) -> (UnixStream, UnixStream) {
        let [(client, near), (server, far)] = [(); 2].map(|()| UnixStream::pair().unwrap());
        [&client, &server].iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
        self.join(near, far);
        (client, server)
    }

    /// Everything that an application reads, and the error that ends it, if any.
    fn read_all(&mut self, mut application: &TcpStream) -> (Vec<u8>, Option<ErrorKind>) {
        let (mut bytes, mut error) = (Vec::new(), None);
        self.until(|_| {
            error = application.read_to_end(&mut bytes).err().map(|error| error.kind());
            error != Some(ErrorKind::WouldBlock)
        });
        (bytes, error)
    }

    /// Write as fast as possible for so many steps, and return how much the reader got. Without one, nothing is read.
    fn pour(&mut self, mut writer: &UnixStream, reader: Option<&UnixStream>, steps: u32) -> usize {
        let (mut count, mut buffer) = (0, vec![0; 64 << 10]);
        for _ in 0..steps {
            while writer.write(&buffer).is_ok() {}
            self.step();
            while let Some(Ok(more @ 1..)) = reader.map(|mut reader| reader.read(&mut buffer)) {
                count += more;
            }
        }
        count
    }
}

fn pattern(length: usize, start: usize) -> Vec<u8> {
    (start..start + length).map(|index| (index % 251) as u8).collect()
}

fn reset(application: TcpStream) {
    sockopt::set_socket_linger(&application, Some(Duration::ZERO)).unwrap();
}

#[test]
fn streams_carry_their_own_bytes_both_ways_through_hand_overs_and_key_updates() {
    let mut pair = Pair::new(2);
    let applications: Vec<_> = (0..3).flat_map(|_| <[_; 2]>::from(pair.connect())).collect();
    let data: Vec<_> = (0..applications.len()).map(|index| pattern(700_000, index)).collect();
    let (mut unwritten, mut read): (Vec<_>, Vec<_>) = data.iter().map(|bytes| (&bytes[..], Vec::new())).unzip();
    pair.until(|pair| {
        pair.client.hand_over();
        pair.server.hand_over();
        let mut ended = 0;
        for (index, mut application) in applications.iter().enumerate() {
            if let Ok(count @ 1..) = application.write(unwritten[index]) {
                unwritten[index] = &unwritten[index][count..];
                if unwritten[index].is_empty() {
                    application.shutdown(Shutdown::Write).unwrap();
                }
            }
            ended += usize::from(application.read_to_end(&mut read[index ^ 1]).is_ok());
        }
        ended == applications.len()
    });
    assert!(read == data);
    for link in [&pair.client.link, &pair.server.link] {
        assert_eq!((link.tally.closed, link.tally.sent, link.tally.received), (3, 2_100_000, 2_100_000));
        assert_eq!(link.growth(), 0);
    }
}

#[test]
fn a_half_closed_connection_still_carries_the_reply() {
    let mut pair = Pair::new(2);
    let (mut client, mut server) = pair.connect();
    client.write_all(b"request").unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(pair.read_all(&server), (b"request".to_vec(), None));
    server.write_all(b"reply").unwrap();
    drop(server);
    assert_eq!(pair.read_all(&client), (b"reply".to_vec(), None));
}

#[test]
fn a_reset_stays_a_reset_and_comes_after_the_bytes_before_it() {
    let mut pair = Pair::new(2);
    let (client, mut server) = pair.connect();
    server.write_all(b"an error page").unwrap();
    reset(server);
    assert_eq!(pair.read_all(&client), (b"an error page".to_vec(), Some(ErrorKind::ConnectionReset)));
}

#[test]
fn a_cut_resets_both_applications_and_ends_the_grant() {
    let mut pair = Pair::new(2);
    let (client, server) = pair.connect();
    pair.server.link.grants.insert(PORT, 10);
    assert!(pair.server.link.cut(PORT + 1, false, pair.server.now).is_empty());
    assert_eq!(pair.server.link.cut(PORT, false, pair.server.now), [40_000]);
    assert!(pair.server.link.grants.is_empty());
    for application in [client, server] {
        assert_eq!(pair.read_all(&application).1, Some(ErrorKind::ConnectionReset));
    }
}

#[test]
fn a_wire_that_ends_cleanly_does_not_end_a_connection_cleanly() {
    let mut pair = Pair::new(2);
    let (client, _server) = pair.connect();
    pair.lanes[1].to.shutdown(Shutdown::Write).unwrap();
    assert_eq!(pair.read_all(&client).1, Some(ErrorKind::ConnectionReset));
    assert!(pair.client.link.has_ended());
}

#[test]
fn each_failure_to_dial_reaches_the_client() {
    for (error, rebuff, result, status) in [
        (Some(Errno::CONNREFUSED), Some(Rebuff::Refused), 1, 503),
        (Some(Errno::TIMEDOUT), None, 2, 503),
        (Some(Errno::MFILE), Some(Rebuff::Unreachable), 3, 502),
        (None, Some(Rebuff::Refused), 1, 401),
    ] {
        let mut pair = Pair::new(2);
        let stream = pair.ask();
        match error {
            Some(error) => pair.server.link.admit(stream, PORT, Err(error), pair.server.now),
            None => pair.server.link.refuse(stream, Response { status, silent: false }, pair.server.now),
        }
        pair.until(|pair| pair.client.link.connections().is_empty());
        let client = &pair.client.link;
        assert_eq!(client.turned_back.first().map(|(_, rebuff)| *rebuff), rebuff);
        assert!(matches!(client.tally.outcomes[..], [Outcome(PORT, 40_000, a, b, ..)] if (a, b) == (result, status)));
        assert_eq!((client.tally.closed, pair.server.link.tally.closed), (1, error.is_some().into()));
        assert!(!client.is_draining());
    }
}

#[test]
fn a_draining_link_keeps_its_connections_and_then_closes() {
    let mut pair = Pair::new(2);
    let (mut client, server) = pair.connect();
    pair.server.link.drain(pair.server.now);
    pair.until(|pair| pair.client.link.capacity(pair.client.now) == 0);
    client.write_all(b"more").unwrap();
    drop(client);
    assert_eq!(pair.read_all(&server), (b"more".to_vec(), None));
    drop(server);
    pair.until(|pair| pair.client.link.has_ended() && pair.server.link.has_ended());
}

#[test]
fn a_leaving_pods_bytes_reach_a_reader_that_starts_only_after_the_link_has_gone() {
    let mut pair = Pair::new(2);
    let (mut client, mut server) = pair.connect_untimed();
    let (data, mut written) = (pattern(8 << 20, 0), 0);
    for _ in 0..50 {
        written += client.write(&data[written..]).unwrap_or(0);
        pair.step();
    }
    assert!(pair.client.link.tally.sent < written as u64);
    pair.client.link.leave(pair.client.now);
    pair.until(|pair| pair.client.link.has_ended());
    let mut read = Vec::new();
    pair.until(|_| server.read_to_end(&mut read).is_ok());
    assert!(read == data[..written]);
}

#[test]
fn one_stream_fills_a_path_with_a_round_trip_of_20_ms() {
    let mut pair = Pair::new(ROUND_TRIP_STEPS);
    let (client, server) = pair.connect_untimed();
    pair.pour(&client, Some(&server), 25 * ROUND_TRIP_STEPS);
    let carried = pair.pour(&client, Some(&server), 100);
    assert!(carried > 95 * BYTES_PER_STEP, "{carried} bytes");
    // Once the window no longer limits the stream, it stops growing.
    let in_flight = ROUND_TRIP_STEPS as usize * BYTES_PER_STEP;
    assert!((pair.server.link.growth() as usize) < 5 * in_flight, "{} bytes", pair.server.link.growth());
}

#[test]
fn a_stalled_reader_gets_no_larger_window_and_holds_up_no_other_stream() {
    let mut pair = Pair::new(ROUND_TRIP_STEPS);
    let (client, _stalled) = pair.connect_untimed();
    pair.pour(&client, None, 10 * ROUND_TRIP_STEPS);
    // The reader's socket takes the first bytes, and the window may grow by half of those.
    let (growth, taken) = (pair.server.link.growth(), pair.server.link.tally.received);
    assert!(u64::from(growth) <= taken / 2);
    pair.pour(&client, None, 50 * ROUND_TRIP_STEPS);
    assert_eq!((pair.server.link.growth(), pair.server.link.tally.received), (growth, taken));
    assert!(pair.client.link.tally.sent - taken <= u64::from(growth) + 65_535);

    let (other_client, other_server) = pair.connect_untimed();
    assert!(pair.pour(&other_client, Some(&other_server), 10 * ROUND_TRIP_STEPS) > 500_000);
}

#[test]
fn a_slow_stream_keeps_its_first_window() {
    let mut pair = Pair::new(ROUND_TRIP_STEPS);
    let (mut client, mut server) = pair.connect_untimed();
    for _ in 0..2000 {
        client.write_all(&[0; 500]).unwrap();
        pair.step();
        let _ = io::copy(&mut server, &mut io::sink());
    }
    assert!(pair.server.link.tally.received > 900_000 && pair.server.link.growth() == 0);
}

#[test]
fn windows_grow_only_within_the_pods_budget() {
    let mut pair = Pair::new(ROUND_TRIP_STEPS);
    pair.server.others_growth = WINDOW_BUDGET - 50_000;
    let (client, server) = pair.connect_untimed();
    assert!(pair.pour(&client, Some(&server), 50 * ROUND_TRIP_STEPS) > 2_000_000);
    assert!((1..=50_000).contains(&pair.server.link.growth()));
}
