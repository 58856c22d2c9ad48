//! One link, against a peer that is not ours or that breaks the rules.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use relay::http2::frame::code::*;
use relay::http2::frame::*;
use relay::http2::message::Response;
use relay::link::report::Outcome;
use relay::link::Rebuff;
use relay::record::{Role, RECORDS_PER_KEY};
use relay::socket::Socket;

use crate::properties::driver::{Driver, PORT};
use crate::properties::script::{encode, frames, narrow_pair, number, Script};

const HBONE: bool = true;
const TUNNEL: bool = false;

fn greeted(role: Role, is_hbone: bool) -> (Script, Driver) {
    let (mut peer, mut driver) = Script::facing(role, is_hbone, RECORDS_PER_KEY);
    peer.say(SETTINGS, 0, 0, &[]);
    peer.exchange(&mut driver);
    (peer, driver)
}

/// As a server, open a connection to the application at the other end of this socket.
fn admit(peer: &mut Script, driver: &mut Driver, stream: u32, socket: &UnixStream) {
    peer.request(stream);
    peer.exchange(driver);
    assert_eq!(driver.link.needs_pod.pop_front(), Some(stream));
    driver.link.admit(stream, PORT, Ok(Socket::new(socket.try_clone().unwrap().into())), driver.now);
    peer.exchange(driver);
}

fn respond(peer: &mut Script, stream: u32, status: u16) {
    peer.say(HEADERS, END_HEADERS, stream, &Response { status, silent: false }.encode());
}

/// The last stream and the error code of the link's latest GOAWAY.
fn goaway(peer: &mut Script, driver: &mut Driver) -> Option<(u32, u32)> {
    peer.exchange(driver);
    let frame = frames(&peer.received).filter(|frame| frame.kind == GOAWAY).last()?;
    Some((number(frame.payload), number(&frame.payload[4..])))
}

fn data_received(peer: &Script) -> usize {
    frames(&peer.received).filter(|frame| frame.kind == DATA).map(|frame| frame.payload.len()).sum()
}

#[test]
fn a_stream_may_not_overrun_its_window() {
    let (mut peer, mut driver) = greeted(Role::Server, HBONE);
    peer.request(1);
    peer.say(DATA, 0, 1, &[0; 65_535]);
    assert_eq!(goaway(&mut peer, &mut driver), None);
    peer.say(DATA, 0, 1, &[0]);
    assert_eq!(goaway(&mut peer, &mut driver), Some((1, FLOW_CONTROL_ERROR)));
    assert!(driver.link.connections().is_empty());
    driver.wait(Duration::from_secs(2));
    assert!(driver.link.has_ended());
}

#[test]
fn a_lowered_initial_window_is_owed_before_more_is_sent() {
    let (mut peer, mut driver) = greeted(Role::Server, HBONE);
    let (mut application, socket) = narrow_pair();
    admit(&mut peer, &mut driver, 1, &socket);
    application.write_all(&[0; 100]).unwrap();
    peer.exchange(&mut driver);
    peer.say(SETTINGS, 0, 0, &[0, 4, 0, 0, 0, 0]);
    peer.exchange(&mut driver);
    application.write_all(&[0; 100]).unwrap();
    peer.say(WINDOW_UPDATE, 0, 1, &130_u32.to_be_bytes());
    peer.exchange(&mut driver);
    assert_eq!(data_received(&peer), 130);
}

#[test]
fn a_client_may_not_open_too_many_streams() {
    for (is_hbone, limit) in [(HBONE, 200), (TUNNEL, 1000)] {
        let (mut peer, mut driver) = greeted(Role::Server, is_hbone);
        (0..limit).for_each(|index| peer.request(2 * index + 1));
        assert_eq!(goaway(&mut peer, &mut driver), None);
        peer.request(2 * limit + 1);
        assert_eq!(goaway(&mut peer, &mut driver), Some((2 * limit + 1, PROTOCOL_ERROR)));
    }
}

#[test]
fn a_rapid_reset_ends_an_hbone_link() {
    let (mut peer, mut driver) = greeted(Role::Server, HBONE);
    for stream in (1..=1001).step_by(2) {
        peer.request(stream);
        peer.say(RST_STREAM, 0, stream, &CANCEL.to_be_bytes());
    }
    assert_eq!(goaway(&mut peer, &mut driver), Some((1001, ENHANCE_YOUR_CALM)));
}

#[test]
fn a_peer_that_pings_and_never_reads_is_dropped() {
    let (mut peer, mut driver) = greeted(Role::Server, HBONE);
    let pings = encode(PING, 0, 0, &[0; 8]).repeat(5000);
    for _ in 0..60 {
        peer.send(&pings);
        while peer.write(usize::MAX) {
            driver.run();
        }
    }
    assert!(driver.link.has_ended());
}

#[test]
fn a_peer_that_never_greets_is_dropped() {
    let (mut peer, mut driver) = Script::facing(Role::Server, HBONE, RECORDS_PER_KEY);
    peer.exchange(&mut driver);
    driver.wait(Duration::from_secs(6));
    assert!(driver.link.has_ended());
}

#[test]
fn a_client_makes_again_only_the_requests_that_a_goaway_leaves_out() {
    let (mut peer, mut driver) = greeted(Role::Client, HBONE);
    assert_eq!([(); 4].map(|()| driver.request()), [1, 3, 5, 7]);
    respond(&mut peer, 1, 200);
    for (last, left) in [(MAX_31_BITS, 4), (5, 3), (7, 3), (5, 3), (2, 1), (0, 1)] {
        peer.say(GOAWAY, 0, 0, &[last.to_be_bytes(), [0; 4]].concat());
        peer.exchange(&mut driver);
        assert_eq!((driver.link.connections().len(), driver.link.capacity(driver.now)), (left, 0));
    }
    assert_eq!(driver.link.turned_back.iter().map(|(_, rebuff)| *rebuff).collect::<Vec<_>>(), [Rebuff::Retry; 3]);
}

#[test]
fn a_server_that_is_silent_after_a_request_gets_no_more_until_it_is_heard() {
    let (mut peer, mut driver) = greeted(Role::Client, TUNNEL);
    driver.request();
    driver.wait(Duration::from_secs(3));
    peer.exchange(&mut driver);
    assert!(frames(&peer.received).any(|frame| frame.kind == PING) && driver.link.capacity(driver.now) == 0);
    peer.say(PING, ACK, 0, &[0; 8]);
    peer.exchange(&mut driver);
    assert!(driver.link.capacity(driver.now) > 0);
}

/// nghttp2 ends a connection whose GOAWAY names a stream that the client could not have opened.
#[test]
fn a_server_that_is_full_of_slow_readers_names_a_real_stream_as_its_last() {
    let (mut peer, mut driver) = greeted(Role::Server, HBONE);
    let (_stalled, socket) = narrow_pair();
    for stream in (1..400).step_by(2) {
        admit(&mut peer, &mut driver, stream, &socket);
        peer.say(DATA, 0, stream, &[0; 16_000]);
        peer.say(RST_STREAM, 0, stream, &CANCEL.to_be_bytes());
    }
    peer.request(401);
    assert_eq!(goaway(&mut peer, &mut driver), Some((399, NO_ERROR)));
}

#[test]
fn requests_that_are_reset_before_the_pod_sees_them_leave_nothing_behind() {
    let (mut peer, mut driver) = greeted(Role::Server, TUNNEL);
    peer.request(1);
    for stream in (3..20_000).step_by(2) {
        peer.request(stream);
        peer.say(RST_STREAM, 0, stream, &CANCEL.to_be_bytes());
    }
    peer.exchange(&mut driver);
    assert!(driver.link.needs_pod.len() <= 2000 && driver.link.needs_pod[0] == 1);
}

#[test]
fn connections_that_are_reset_while_they_wait_for_the_wire_leave_nothing_behind() {
    let (mut peer, mut driver) = greeted(Role::Server, HBONE);
    let (mut application, socket) = narrow_pair();
    application.write_all(&[0; 65_536]).unwrap(); // more than the connection's window, which the peer never refills
    for stream in (1..2000).step_by(2) {
        admit(&mut peer, &mut driver, stream, &socket);
        peer.say(RST_STREAM, 0, stream, &CANCEL.to_be_bytes());
    }
    driver.link.tally = Default::default();
    assert!(driver.link.state().len() < 2000);
}

#[test]
fn any_successful_status_opens_the_connection() {
    let (mut peer, mut driver) = greeted(Role::Client, HBONE);
    for status in [200, 204, 300] {
        let stream = driver.request();
        respond(&mut peer, stream, 100);
        respond(&mut peer, stream, status);
    }
    peer.exchange(&mut driver);
    assert_eq!(driver.link.needs_pod, [1, 3]);
}

#[test]
fn a_grant_is_not_used_while_the_agent_is_far_behind_with_its_outcomes() {
    let (_, mut driver) = greeted(Role::Server, TUNNEL);
    driver.link.grants.insert(PORT, 10);
    assert_eq!([PORT, PORT + 1].map(|port| driver.link.granted(port)), [10, 0]);
    driver.link.tally.outcomes = vec![Outcome(PORT, 40_000, 1, 503, 0, None); 100_000];
    assert_eq!(driver.link.granted(PORT), 0);
}
