//! The HPACK decoder takes any blocks within its limits. Its Huffman decoding is that of a slow decoder which follows
//! the RFC bit by bit.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use relay::http2::hpack::{Decoder, MAX_HEADER_BYTES};

use super::choices::Choices;

/// The length of each symbol's code in RFC 7541, appendix B, ending with EOS. The code is canonical, so that is enough.
#[rustfmt::skip]
const CODE_LENGTHS: [u8; 257] = [
    13, 23, 28, 28, 28, 28, 28, 28, 28, 24, 30, 28, 28, 30, 28, 28, 28, 28, 28, 28, 28, 28, 30, 28, 28, 28, 28, 28, 28,
    28, 28, 28, 6, 10, 10, 12, 13, 6, 8, 11, 10, 10, 8, 11, 8, 6, 6, 6, 5, 5, 5, 6, 6, 6, 6, 6, 6, 6, 7, 8, 15, 6, 12,
    10, 13, 6, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 8, 7, 8, 13, 19, 13, 14, 6, 15, 5, 6,
    5, 6, 5, 6, 6, 6, 5, 7, 7, 6, 6, 6, 5, 6, 7, 6, 5, 5, 6, 7, 7, 7, 7, 7, 15, 11, 14, 13, 28, 20, 22, 20, 20, 22, 22,
    22, 23, 22, 23, 23, 23, 23, 23, 24, 23, 24, 24, 22, 23, 24, 23, 23, 23, 23, 21, 22, 23, 22, 23, 23, 24, 22, 21, 20,
    22, 22, 23, 23, 21, 23, 22, 22, 24, 21, 22, 23, 23, 21, 21, 22, 21, 23, 22, 23, 23, 20, 22, 22, 22, 23, 22, 22, 23,
    26, 26, 20, 19, 22, 23, 22, 25, 26, 26, 26, 27, 27, 26, 24, 25, 19, 21, 26, 27, 27, 26, 27, 24, 21, 21, 26, 26, 28,
    27, 27, 27, 20, 24, 20, 21, 22, 21, 21, 23, 22, 22, 25, 25, 24, 24, 26, 23, 26, 27, 26, 26, 27, 27, 27, 27, 27, 28,
    27, 27, 27, 27, 27, 26, 30,
];

/// Each symbol, by the length and the bits of its code.
pub static SYMBOLS: LazyLock<BTreeMap<(u8, u32), usize>> = LazyLock::new(|| {
    let (mut symbols, mut code) = (BTreeMap::new(), 0);
    for length in 1..=30 {
        code <<= 1;
        for symbol in (0..CODE_LENGTHS.len()).filter(|&symbol| CODE_LENGTHS[symbol] == length) {
            symbols.insert((length, code), symbol);
            code += 1;
        }
    }
    symbols
});

pub fn check(bytes: &[u8]) -> &'static str {
    let choices = &mut Choices(bytes);
    let decoder = &mut Decoder::default();
    check_huffman(choices.some_bytes());
    while choices.remain() {
        let block = match choices.below(4) {
            // A well-formed field for the dynamic table, so that the table fills and evicts.
            0 => [&[0x41, 0x7F, 0xFF, 1][..], &[choices.byte(); 0x7F + 0xFF]].concat(),
            1 => vec![0xBE + choices.below(12) as u8; choices.one_of(&[1, 1, 2, 100])],
            _ => choices.some_bytes().to_vec(),
        };
        let Some(fields) = decode(decoder, &block) else { return "refused" };
        let table: Vec<_> = (62..127).map_while(|index| decode(decoder, &[0x80 | index])).flatten().collect();
        for (fields, limit) in [(fields, MAX_HEADER_BYTES), (table, 4096)] {
            assert!(fields.iter().map(|(name, value)| name.len() + value.len() + 32).sum::<usize>() <= limit);
        }
    }
    "decoded"
}

/// `text` must be shorter than 127 bytes. Returns what it stands for.
pub fn check_huffman(text: &[u8]) -> Option<Vec<u8>> {
    let block = [&[0x01, 0x80 | text.len() as u8], text].concat();
    let decoded = decode(&mut Decoder::default(), &block).map(|mut fields| fields.remove(0).1);
    assert_eq!(decoded, decode_slowly(text), "for {text:02x?}");
    decoded
}

fn decode(decoder: &mut Decoder, block: &[u8]) -> Option<Vec<(Vec<u8>, Vec<u8>)>> {
    let mut fields = Vec::new();
    decoder.decode(block, |name, value| fields.push((name.to_vec(), value.to_vec()))).ok()?;
    Some(fields)
}

fn decode_slowly(text: &[u8]) -> Option<Vec<u8>> {
    let (mut decoded, mut length, mut code) = (Vec::new(), 0, 0);
    for bit in text.iter().flat_map(|byte| (0..8).rev().map(move |place| byte >> place & 1)) {
        (length, code) = (length + 1, code << 1 | u32::from(bit));
        if let Some(&symbol) = SYMBOLS.get(&(length, code)) {
            decoded.push(u8::try_from(symbol).ok()?);
            (length, code) = (0, 0);
        }
    }
    (length < 8 && code == (1 << length) - 1).then_some(decoded)
}
