//! An HTTP/2 session takes any bytes, and answers with at most as many. How they are split changes nothing.

use relay::clock::Time;
use relay::fault::Fault;
use relay::http2::frame;
use relay::http2::session::{Session, PREFACE};
use relay::record::Role;

use super::choices::Choices;
use super::script::encode;

pub fn check(bytes: &[u8]) -> &'static str {
    let choices = &mut Choices(bytes);
    let (role, piece) = (choices.one_of(&[Role::Client, Role::Server]), 1 + choices.below(40));
    let mut input = Vec::new();
    if choices.below(16) < 15 {
        input.extend(if role == Role::Server { PREFACE } else { &[] });
        input.extend(encode(frame::SETTINGS, 0, 0, &[]));
    }
    while choices.remain() {
        let (kind, flags, stream) = (choices.below(12) as u8, choices.byte(), choices.one_of(&[1, 0, 3, 5, 2]));
        let length = choices.one_of(&[4, 0, 8, 6, 5, 1, 12, 30]);
        let payload = choices.bytes(length);
        input.extend(if kind == 11 { payload.to_vec() } else { encode(kind, flags, stream, payload) });
    }

    let whole = run(role, &input, usize::MAX);
    assert_eq!(whole, run(role, &input, piece));
    let (_, output, end) = whole;
    assert!(output.len() <= input.len());
    match end {
        Ok(()) => "open",
        Err(Fault::Http2(..)) => "broken",
        Err(fault) => panic!("{fault}"),
    }
}

/// What the session has made of the input, what it has answered, and how it has ended.
fn run(role: Role, input: &[u8], piece: usize) -> (Vec<String>, Vec<u8>, Result<(), Fault>) {
    let mut session = Session::new(role, 100, Time::default());
    if role == Role::Client {
        session.send_request(&[]);
        session.send_request(&[]);
    }
    session.output.clear();
    let (mut seen, mut unread) = (Vec::new(), Vec::new());
    for more in input.chunks(piece) {
        unread.extend(more);
        let mut rest = &unread[..];
        loop {
            match session.receive(&mut rest, Time::default()) {
                Ok(Some(incoming)) => seen.push(format!("{incoming:?}")),
                Ok(None) => break,
                Err(fault) => return (seen, session.output, Err(fault)),
            }
        }
        unread = rest.to_vec();
    }
    (seen, session.output, Ok(()))
}
