use relay::fault::Fault;
use relay::http2::frame::code;
use relay::http2::hpack::{self, Decoder, TOO_LONG};
use relay::http2::message::{Request, Response};

use super::hex;
use crate::properties::hpack::{check_huffman, SYMBOLS};

fn decode(decoder: &mut Decoder, block: &[u8]) -> Result<String, Fault> {
    let mut text = String::new();
    decoder.decode(block, |name, value| text += &format!("{}: {}\n", name.escape_ascii(), value.escape_ascii()))?;
    Ok(text)
}

/// The entries of the dynamic table, newest first.
fn table(decoder: &mut Decoder) -> Vec<String> {
    (62..127).map_while(|index| decode(decoder, &[0x80 | index]).ok()).collect()
}

fn block(fields: &[(&str, &str)]) -> Vec<u8> {
    let mut block = Vec::new();
    fields.iter().for_each(|(name, value)| hpack::encode(&mut block, name, value));
    block
}

#[test]
fn the_single_fields_of_rfc_7541_are_decoded() {
    for (encoded, field, entries) in [
        ("400a 6375 7374 6f6d 2d6b 6579 0d63 7573 746f 6d2d 6865 6164 6572", "custom-key: custom-header\n", 1),
        ("040c 2f73 616d 706c 652f 7061 7468", ":path: /sample/path\n", 0),
        ("1008 7061 7373 776f 7264 0673 6563 7265 74", "password: secret\n", 0),
        ("82", ":method: GET\n", 0),
    ] {
        let decoder = &mut Decoder::default();
        assert_eq!(decode(decoder, &hex(encoded)).unwrap(), field);
        assert_eq!(table(decoder).len(), entries);
    }
}

#[test]
fn the_requests_of_rfc_7541_are_decoded() {
    let (authority, cache, custom) =
        (":authority: www.example.com\n", "cache-control: no-cache\n", "custom-key: custom-value\n");
    let requests = [
        format!(":method: GET\n:scheme: http\n:path: /\n{authority}"),
        format!(":method: GET\n:scheme: http\n:path: /\n{authority}{cache}"),
        format!(":method: GET\n:scheme: https\n:path: /index.html\n{authority}{custom}"),
    ];
    let plain = [
        "8286 8441 0f77 7777 2e65 7861 6d70 6c65 2e63 6f6d",
        "8286 84be 5808 6e6f 2d63 6163 6865",
        "8287 85bf 400a 6375 7374 6f6d 2d6b 6579 0c63 7573 746f 6d2d 7661 6c75 65",
    ];
    let huffman = [
        "8286 8441 8cf1 e3c2 e5f2 3a6b a0ab 90f4 ff",
        "8286 84be 5886 a8eb 1064 9cbf",
        "8287 85bf 4088 25a8 49e9 5ba9 7d7f 8925 a849 e95b b8e8 b4bf",
    ];
    for blocks in [plain, huffman] {
        let decoder = &mut Decoder::default();
        assert_eq!(blocks.map(|block| decode(decoder, &hex(block)).unwrap()), requests);
        assert_eq!(table(decoder), [custom, cache, authority]);
    }
}

#[test]
fn the_responses_of_rfc_7541_are_decoded_and_evict_entries() {
    let date = |second| format!("date: Mon, 21 Oct 2013 20:13:{second} GMT\n");
    let head = |status, at| {
        format!(":status: {status}\ncache-control: private\n{}location: https://www.example.com\n", date(at))
    };
    let (gzip, cookie) =
        ("content-encoding: gzip\n", "set-cookie: foo=ASDJKHQKBZXOQWEOPIUAXQWEOIU; max-age=3600; version=1\n");
    let responses = [head(302, 21), head(307, 21), head(200, 22) + gzip + cookie];
    let plain = [
        "4803 3330 3258 0770 7269 7661 7465 611d 4d6f 6e2c 2032 3120 4f63 7420 3230 3133 2032 303a 3133 3a32 3120 474d
         546e 1768 7474 7073 3a2f 2f77 7777 2e65 7861 6d70 6c65 2e63 6f6d",
        "4803 3330 37c1 c0bf",
        "88c1 611d 4d6f 6e2c 2032 3120 4f63 7420 3230 3133 2032 303a 3133 3a32 3220 474d 54c0 5a04 677a 6970 7738 666f
         6f3d 4153 444a 4b48 514b 425a 584f 5157 454f 5049 5541 5851 5745 4f49 553b 206d 6178 2d61 6765 3d33 3630 303b
         2076 6572 7369 6f6e 3d31",
    ];
    let huffman = [
        "4882 6402 5885 aec3 771a 4b61 96d0 7abe 9410 54d4 44a8 2005 9504 0b81 66e0 82a6 2d1b ff6e 919d 29ad 1718 63c7
         8f0b 97c8 e9ae 82ae 43d3",
        "4883 640e ffc1 c0bf",
        "88c1 6196 d07a be94 1054 d444 a820 0595 040b 8166 e084 a62d 1bff c05a 839b d9ab 77ad 94e7 821d d7f2 e6c7 b335
         dfdf cd5b 3960 d5af 2708 7f36 72c1 ab27 0fb5 291f 9587 3160 65c0 03ed 4ee5 b106 3d50 07",
    ];
    for blocks in [plain, huffman] {
        let decoder = &mut Decoder::default();
        decode(decoder, &hex("3f e1 01")).unwrap(); // these examples have a table of 256 bytes
        assert_eq!(blocks.map(|block| decode(decoder, &hex(block)).unwrap()), responses);
        assert_eq!(table(decoder), [cookie, gzip, &date(22)]);
    }
}

#[test]
fn every_pair_of_bytes_comes_back_from_its_huffman_code() {
    let codes: Vec<_> =
        SYMBOLS.iter().filter_map(|(&code, &symbol)| Some((code, u8::try_from(symbol).ok()?))).collect();
    assert_eq!(codes.len(), 256);
    for &((first_length, first_code), first) in &codes {
        for &((second_length, second_code), second) in &codes {
            let length = first_length + second_length;
            let bits = (u64::from(first_code) << second_length | u64::from(second_code)) << (64 - length);
            let text = (bits | u64::MAX >> length).to_be_bytes();
            assert_eq!(check_huffman(&text[..length.div_ceil(8).into()]), Some(vec![first, second]));
        }
    }
}

#[test]
fn a_malformed_block_is_a_compression_error() {
    for (encoded, what) in [
        ("80", "the index zero"),
        ("be", "an index past the table"),
        ("7e 01 61", "a name past the table"),
        ("ff", "an integer that is cut short"),
        ("ff ff ff ff ff 01", "an integer that is too long"),
        ("01 02 61", "a string that is cut short"),
        ("00 01 61", "a name with no value"),
        ("3f e2 1f", "a table of 4097 bytes"),
        ("82 20", "a new size after a field"),
        ("01 84 ff ff ff ff", "EOS in a string"),
        ("01 82 1f ff", "a whole byte of padding"),
    ] {
        let decoded = decode(&mut Decoder::default(), &hex(encoded));
        assert!(matches!(decoded, Err(Fault::Http2(code::COMPRESSION_ERROR, _))), "{what}");
    }
}

#[test]
fn a_short_block_cannot_stand_for_long_headers() {
    let (decoder, entry) = (&mut Decoder::default(), [hex("41 7f 81 1e"), vec![b'a'; 3968]].concat());
    decode(decoder, &entry).unwrap();
    assert!(decode(decoder, &[0xBE; 4]).is_ok());
    assert_eq!(decode(decoder, &[0xBE; 5]), Err(TOO_LONG));
}

#[test]
fn an_entry_that_is_larger_than_the_table_empties_it() {
    let decoder = &mut Decoder::default();
    decode(decoder, &hex("3f 0d 41 02 6161")).unwrap(); // 44 bytes, and an entry of exactly that size
    assert_eq!(table(decoder), [":authority: aa\n"]);
    assert_eq!(decode(decoder, &hex("7e 03 616161")).unwrap(), ":authority: aaa\n");
    assert!(table(decoder).is_empty());
}

#[test]
fn our_own_requests_and_responses_are_read_back() {
    for (client, server) in [("10.0.0.1:1023", "10.0.0.2:80"), ("[fd00::1]:1023", "[fd00::2]:80")] {
        let block = Request::encode(client.parse().unwrap(), server.parse().unwrap());
        let expected = Request { is_connect: true, authority: server.into(), source_port: 1023 };
        assert_eq!(Request::decode(&mut Decoder::default(), &block), Ok(expected));
    }
    for response in [(200, false), (401, true), (503, false)].map(|(status, silent)| Response { status, silent }) {
        assert_eq!(Response::decode(&mut Decoder::default(), &response.encode()), Ok(response));
    }
}

#[test]
fn only_a_plain_and_well_formed_connect_counts_as_one() {
    let is_connect = |fields: &[_]| Request::decode(&mut Decoder::default(), &block(fields)).unwrap().is_connect;
    let (method, authority) = ((":method", "CONNECT"), (":authority", "10.0.0.2:80"));
    assert!(is_connect(&[method, authority, ("baggage", "a=b")]));
    assert!(!is_connect(&[(":method", "GET"), authority]));
    assert!(!is_connect(&[("baggage", "a=b"), method, authority]));
    for extra in [(":protocol", "websocket"), (":authority", "10.0.0.2:22"), (":status", "200"), ("Up", ""), ("", "")] {
        assert!(!is_connect(&[method, authority, extra]), "{extra:?}");
    }
}

#[test]
fn a_malformed_response_has_no_status() {
    let ok = (":status", "200");
    for fields in [&[][..], &[(":status", "0200")], &[ok, ok], &[("via", ""), ok], &[ok, (":path", "/")]] {
        assert_eq!(Response::decode(&mut Decoder::default(), &block(fields)), Ok(Response::default()));
    }
}

#[test]
fn huffman_padding_must_be_the_start_of_eos() {
    assert_eq!(check_huffman(&[0b0000_0111]), Some(b"0".to_vec()));
    assert_eq!(check_huffman(&[0b0000_0011]), None);
    for text in 0..=u16::MAX {
        check_huffman(&text.to_be_bytes());
    }
}
