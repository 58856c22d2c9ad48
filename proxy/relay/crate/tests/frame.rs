use relay::fault::Fault;
use relay::frame::{payloads, Body, Frame};

#[test]
fn every_frame_has_the_documented_encoding_and_waits_until_it_is_whole() {
    let frames: [(Body, &[u8]); 6] = [
        (Body::Open { port: 0x9c40 }, &[1, 1, 2, 3, 4, 0, 2, 0x9c, 0x40]),
        (Body::Answer { outcome: 3 }, &[2, 1, 2, 3, 4, 0, 1, 3]),
        (Body::Data { length: 0x0506 }, &[3, 1, 2, 3, 4, 5, 6]),
        (Body::End, &[4, 1, 2, 3, 4, 0, 0]),
        (Body::Reset, &[5, 1, 2, 3, 4, 0, 0]),
        (Body::Done, &[6, 1, 2, 3, 4, 0, 0]),
    ];
    for (body, bytes) in frames {
        let (frame, mut out) = (Frame { body, connection: 0x0102_0304 }, [0; 16]);
        let length = frame.encode(&mut out);
        assert_eq!(&out[..length], bytes);
        assert_eq!(Frame::parse(&out), Ok(Some((frame, &out[length..]))));
        assert!((0..length).all(|end| Frame::parse(&bytes[..end]) == Ok(None)));
    }
}

#[test]
fn an_unknown_kind_or_a_wrong_length_is_refused_at_its_header() {
    for (kind, length) in [(0, 0), (7, 0), (1, 1), (1, 3), (2, 0), (3, 0), (4, 1), (5, 1), (6, 1)] {
        let header = [kind, 0, 0, 0, 1, 0, length];
        assert_eq!(Frame::parse(&header), Err(Fault::MalformedFrame { kind, length: length.into() }));
    }
}

#[test]
fn a_run_of_data_ends_at_any_other_frame_or_connection() {
    let run = |rest: &[u8]| {
        let bytes = [b"ab", &[3, 0, 0, 0, 1, 0, 1][..], b"c", rest].concat();
        payloads(&bytes, 2, 1).collect::<Vec<_>>().concat()
    };
    assert_eq!(run(&[3, 0, 0, 0, 1, 0, 9, b'd']), b"abcd");
    assert_eq!(run(&[3, 0, 0, 0, 2, 0, 1, b'd']), b"abc");
    assert_eq!(run(&[4, 0, 0, 0, 1, 0, 0, 3, 0, 0, 0, 1, 0, 1, b'd']), b"abc");
    assert_eq!(run(&[3, 0, 0]), b"abc");
}
