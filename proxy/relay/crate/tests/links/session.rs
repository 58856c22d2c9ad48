use std::time::Duration;

use relay::clock::Time;
use relay::fault::Fault;
use relay::http2::frame::code::*;
use relay::http2::frame::*;
use relay::http2::hpack::{MAX_HEADER_BYTES, NO_DYNAMIC_TABLE, TOO_LONG};
use relay::http2::message::{Request, Response};
use relay::http2::session::{Incoming, Session, PREFACE};
use relay::record::Role;

use super::hex;
use crate::properties::script::{encode, frames, number};

const PADDED: u8 = 0x8;
const HAS_PRIORITY: u8 = 0x20;

fn receive<'a>(session: &mut Session, mut input: &'a [u8]) -> Result<Vec<Incoming<'a>>, Fault> {
    let all = std::iter::from_fn(|| session.receive(&mut input, Time::default()).transpose());
    all.filter(|incoming| *incoming != Ok(Incoming::Handled)).collect()
}

fn error(session: &mut Session, input: &[u8]) -> Option<u32> {
    match receive(session, input) {
        Err(Fault::Http2(code, _)) => Some(code),
        _ => None,
    }
}

/// A session whose peer has greeted it, and on which stream 1 has begun.
fn greeted(role: Role) -> Session {
    let mut session = Session::new(role, 100, Time::default());
    let settings = encode(SETTINGS, 0, 0, &[]);
    if role == Role::Server {
        receive(&mut session, &[PREFACE, &settings, &encode(HEADERS, END_HEADERS, 1, &[])].concat()).unwrap();
    } else {
        receive(&mut session, &settings).unwrap();
        session.send_request(&[]);
    }
    session.output.clear();
    session
}

#[test]
fn two_sessions_greet_each_other_and_measure_their_round_trip() {
    let [mut client, mut server] = [Role::Client, Role::Server].map(|role| Session::new(role, 7, Time::default()));
    assert!(!client.is_greeted());
    receive(&mut server, &client.output).unwrap();
    let (mut answer, delay) = (&server.output[..], Duration::from_millis(20));
    while client.receive(&mut answer, Time::default() + delay).unwrap().is_some() {}
    assert!(client.is_greeted() && server.is_greeted());
    assert_eq!((client.peer_max_streams(), client.send_window(), client.round_trip()), (7, 1 << 30, delay));
}

#[test]
fn a_connection_must_begin_with_the_preface_and_settings() {
    let server = || Session::new(Role::Server, 100, Time::default());
    assert_eq!(receive(&mut server(), &PREFACE[..23]), Ok(vec![]));
    assert_eq!(error(&mut server(), b"G"), Some(PROTOCOL_ERROR));
    for first in [encode(PING, 0, 0, &[0; 8]), encode(SETTINGS, ACK, 0, &[]), encode(HEADERS, END_HEADERS, 1, &[])] {
        assert_eq!(error(&mut server(), &[PREFACE, &first].concat()), Some(PROTOCOL_ERROR));
    }
}

#[test]
fn each_bad_frame_has_its_error_code() {
    for (kind, flags, stream, payload, code) in [
        (DATA, 0, 0, "", PROTOCOL_ERROR),
        (DATA, 0, 2, "", PROTOCOL_ERROR),
        (DATA, 0, 3, "", PROTOCOL_ERROR),
        (DATA, PADDED, 1, "", FRAME_SIZE_ERROR),
        (DATA, PADDED, 1, "02 00", PROTOCOL_ERROR),
        (HEADERS, END_HEADERS, 0, "", PROTOCOL_ERROR),
        (HEADERS, END_HEADERS, 2, "", PROTOCOL_ERROR),
        (HEADERS, END_HEADERS | HAS_PRIORITY, 1, "00000000", PROTOCOL_ERROR),
        (HEADERS, END_HEADERS, 1, "80", COMPRESSION_ERROR),
        (PRIORITY, 0, 0, "00000000 00", PROTOCOL_ERROR),
        (PRIORITY, 0, 1, "00000000", FRAME_SIZE_ERROR),
        (RST_STREAM, 0, 0, "00000000", PROTOCOL_ERROR),
        (RST_STREAM, 0, 3, "00000000", PROTOCOL_ERROR),
        (RST_STREAM, 0, 1, "000000", FRAME_SIZE_ERROR),
        (SETTINGS, 0, 1, "", PROTOCOL_ERROR),
        (SETTINGS, ACK, 0, "0003 00000001", FRAME_SIZE_ERROR),
        (SETTINGS, 0, 0, "0003 000000", FRAME_SIZE_ERROR),
        (SETTINGS, 0, 0, "0002 00000002", PROTOCOL_ERROR),
        (SETTINGS, 0, 0, "0004 80000000", FLOW_CONTROL_ERROR),
        (SETTINGS, 0, 0, "0005 00003fff", PROTOCOL_ERROR),
        (SETTINGS, 0, 0, "0005 01000000", PROTOCOL_ERROR),
        (PUSH_PROMISE, END_HEADERS, 1, "00000002", PROTOCOL_ERROR),
        (PING, 0, 1, "00000000 00000000", PROTOCOL_ERROR),
        (PING, 0, 0, "00000000", FRAME_SIZE_ERROR),
        (GOAWAY, 0, 1, "00000000 00000000", PROTOCOL_ERROR),
        (GOAWAY, 0, 0, "00000000", FRAME_SIZE_ERROR),
        (WINDOW_UPDATE, 0, 0, "00000000", PROTOCOL_ERROR),
        (WINDOW_UPDATE, 0, 3, "00000001", PROTOCOL_ERROR),
        (WINDOW_UPDATE, 0, 0, "7fff0001", FLOW_CONTROL_ERROR),
        (WINDOW_UPDATE, 0, 0, "01", FRAME_SIZE_ERROR),
        (CONTINUATION, END_HEADERS, 1, "", PROTOCOL_ERROR),
    ] {
        for role in [Role::Client, Role::Server] {
            let frame = encode(kind, flags, stream, &hex(payload));
            assert_eq!(error(&mut greeted(role), &frame), Some(code), "{frame:02x?}");
        }
    }
    assert_eq!(error(&mut greeted(Role::Client), &encode(HEADERS, END_HEADERS, 3, &[])), Some(PROTOCOL_ERROR));
}

#[test]
fn what_is_unknown_or_reserved_is_ignored() {
    let input = [
        encode(0xFA, 0xFF, 9, b"an extension"),
        encode(PRIORITY, 0, 9, &[0; 5]),
        encode(PING, ACK, 0, &[0; 8]),
        encode(SETTINGS, 0, 0, &hex("fafa ffffffff 0001 00000000")),
        encode(WINDOW_UPDATE, 0xFF, 1 | 1 << 31, &hex("80000007")),
    ]
    .concat();
    let mut session = greeted(Role::Server);
    let expected = vec![Incoming::Settings { window_change: 0 }, Incoming::Credit { stream: 1, amount: 7 }];
    assert_eq!(receive(&mut session, &input), Ok(expected));
    assert_eq!(session.output, encode(SETTINGS, ACK, 0, &[]));
}

#[test]
fn a_ping_is_echoed() {
    let mut session = greeted(Role::Client);
    receive(&mut session, &encode(PING, 0, 0, b"12345678")).unwrap();
    assert_eq!(session.output, encode(PING, ACK, 0, b"12345678"));
}

#[test]
fn padding_counts_against_the_window_and_is_not_data() {
    let input = encode(DATA, PADDED | END_STREAM, 1, b"\x02hi\0\0");
    let expected = Incoming::Data { stream: 1, data: b"hi", cost: 5, end: true };
    assert_eq!(receive(&mut greeted(Role::Server), &input), Ok(vec![expected]));
}

#[test]
fn a_header_block_may_be_split_and_padded_but_not_interrupted() {
    let block = Request::encode("10.0.0.1:5".parse().unwrap(), "10.0.0.2:80".parse().unwrap());
    let start = [&[1, 0, 0, 0, 0, 0], &block[..7], &[0]].concat();
    let start = encode(HEADERS, END_STREAM | PADDED | HAS_PRIORITY, 5, &start);
    let input = [&start[..], &encode(CONTINUATION, 0, 5, &[]), &encode(CONTINUATION, END_HEADERS, 5, &block[7..])];
    let request = Request { is_connect: true, authority: "10.0.0.2:80".into(), source_port: 5 };
    let expected = Incoming::Request { stream: 5, request, end: true };
    assert_eq!(receive(&mut greeted(Role::Server), &input.concat()), Ok(vec![expected]));

    for other in [encode(PING, 0, 0, &[0; 8]), encode(CONTINUATION, 0, 1, &[]), encode(0xFA, 0, 5, &[])] {
        assert_eq!(error(&mut greeted(Role::Server), &[&start[..], &other].concat()), Some(PROTOCOL_ERROR));
    }
}

#[test]
fn a_stream_id_is_never_used_for_a_second_request() {
    let input = [5, 5, 3].map(|stream| encode(HEADERS, END_HEADERS, stream, &[])).concat();
    let seen = receive(&mut greeted(Role::Server), &input).unwrap();
    let not_a_request = |stream| Incoming::Response { stream, response: Response::default(), end: false };
    assert_eq!(seen[1..], [not_a_request(5), not_a_request(3)]);
}

#[test]
fn frames_headers_and_settings_have_limits() {
    let session = || greeted(Role::Server);
    assert!(receive(&mut session(), &encode(DATA, 0, 1, &[0; MAX_PAYLOAD])).is_ok());
    assert_eq!(error(&mut session(), &header(DATA, 0, 1, MAX_PAYLOAD + 1)), Some(FRAME_SIZE_ERROR));

    let filler = [NO_DYNAMIC_TABLE; MAX_HEADER_BYTES + 1];
    assert!(receive(&mut session(), &encode(HEADERS, END_HEADERS, 3, &filler[1..])).is_ok());
    assert_eq!(receive(&mut session(), &encode(HEADERS, END_HEADERS, 3, &filler)), Err(TOO_LONG));
    let endless = [encode(HEADERS, 0, 3, &filler[1..]), encode(CONTINUATION, 0, 3, &filler[..1])].concat();
    assert_eq!(receive(&mut session(), &endless), Err(TOO_LONG));

    assert_eq!(error(&mut session(), &encode(SETTINGS, 0, 0, &[]).repeat(99)), None);
    assert_eq!(error(&mut session(), &encode(SETTINGS, 0, 0, &[]).repeat(100)), Some(ENHANCE_YOUR_CALM));
}

#[test]
fn the_connections_window_is_refilled_long_before_it_runs_out() {
    let (mut session, data) = (greeted(Role::Server), encode(DATA, 0, 1, &[0; MAX_PAYLOAD]));
    let count = (1..).find(|_| receive(&mut session, &data).is_err() || !session.output.is_empty()).unwrap();
    let update = frames(&session.output).next().unwrap();
    assert_eq!((update.kind, update.stream, number(update.payload)), (WINDOW_UPDATE, 0, count * MAX_PAYLOAD as u32));
    assert!(number(update.payload) < 3 << 28);
}

#[test]
fn only_the_first_header_block_gives_up_the_dynamic_table() {
    let mut session = Session::new(Role::Client, 100, Time::default());
    assert_eq!([session.send_request(&[0x82]), session.send_request(&[0x82])], [1, 3]);
    let blocks: Vec<_> = frames(&session.output).filter(|each| each.kind == HEADERS).map(|each| each.payload).collect();
    assert_eq!(blocks, [&[NO_DYNAMIC_TABLE, 0x82][..], &[0x82]]);
}
