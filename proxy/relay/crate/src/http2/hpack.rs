//! Header compression (RFC 7541). We decode all of it, and encode only literals, so only the decoder has state.

use std::borrow::Cow;
use std::collections::VecDeque;

use httlib_huffman::encoder::table::ENCODE_TABLE;
use httlib_huffman::DecoderSpeed;
use serde::{Deserialize, Serialize};

use super::frame::code;
use crate::fault::Fault;

/// The most that one request's or response's headers may take, both encoded and decoded.
pub const MAX_HEADER_BYTES: usize = 16 << 10;
pub const TOO_LONG: Fault = Fault::Http2(code::ENHANCE_YOUR_CALM, "a header block is too long");
/// Tells the peer's decoder that we use no dynamic table. After that, no setting of its own can require another size.
pub const NO_DYNAMIC_TABLE: u8 = 0x20;

const MAX_TABLE_BYTES: usize = 4096;
const ENTRY_OVERHEAD: usize = 32;
const MALFORMED: Fault = Fault::Http2(code::COMPRESSION_ERROR, "a header block cannot be decoded");

/// RFC 7541, appendix A. The first entry has the index 1.
#[rustfmt::skip]
const STATIC_TABLE: [(&str, &str); 61] = [
    (":authority", ""), (":method", "GET"), (":method", "POST"), (":path", "/"), (":path", "/index.html"),
    (":scheme", "http"), (":scheme", "https"), (":status", "200"), (":status", "204"), (":status", "206"),
    (":status", "304"), (":status", "400"), (":status", "404"), (":status", "500"), ("accept-charset", ""),
    ("accept-encoding", "gzip, deflate"), ("accept-language", ""), ("accept-ranges", ""), ("accept", ""),
    ("access-control-allow-origin", ""), ("age", ""), ("allow", ""), ("authorization", ""), ("cache-control", ""),
    ("content-disposition", ""), ("content-encoding", ""), ("content-language", ""), ("content-length", ""),
    ("content-location", ""), ("content-range", ""), ("content-type", ""), ("cookie", ""), ("date", ""), ("etag", ""),
    ("expect", ""), ("expires", ""), ("from", ""), ("host", ""), ("if-match", ""), ("if-modified-since", ""),
    ("if-none-match", ""), ("if-range", ""), ("if-unmodified-since", ""), ("last-modified", ""), ("link", ""),
    ("location", ""), ("max-forwards", ""), ("proxy-authenticate", ""), ("proxy-authorization", ""), ("range", ""),
    ("referer", ""), ("refresh", ""), ("retry-after", ""), ("server", ""), ("set-cookie", ""),
    ("strict-transport-security", ""), ("transfer-encoding", ""), ("user-agent", ""), ("vary", ""), ("via", ""),
    ("www-authenticate", ""),
];

/// The decoder's dynamic table. The names of the fields are part of the hand-over's format.
#[derive(Serialize, Deserialize)]
pub struct Decoder {
    /// Names and values, newest first.
    entries: VecDeque<(Vec<u8>, Vec<u8>)>,
    size: usize,
    capacity: usize,
}

impl Default for Decoder {
    fn default() -> Self {
        Self { entries: VecDeque::new(), size: 0, capacity: MAX_TABLE_BYTES }
    }
}

impl Decoder {
    /// Call `field` with each name and value of a whole header block.
    pub fn decode(&mut self, mut block: &[u8], mut field: impl FnMut(&[u8], &[u8])) -> Result<(), Fault> {
        // A byte of the block can stand for a whole entry, so the decoded size needs a limit of its own.
        let mut decoded = 0;
        while let [first, ..] = *block {
            if first & 0xE0 == 0x20 {
                self.capacity = take_integer(&mut block, 5)?;
                if decoded > 0 || self.capacity > MAX_TABLE_BYTES {
                    return Err(MALFORMED);
                }
                self.evict();
                continue;
            }
            let (name, value) = self.take_field(&mut block)?;
            let size = name.len() + value.len() + ENTRY_OVERHEAD;
            decoded += size;
            if decoded > MAX_HEADER_BYTES {
                return Err(TOO_LONG);
            }
            field(&name, &value);
            if first & 0xC0 == 0x40 {
                let entry = (name.into_owned(), value.into_owned());
                self.entries.push_front(entry);
                self.size += size;
                self.evict();
            }
        }
        Ok(())
    }

    fn take_field<'a, 'b: 'a>(&'a self, block: &mut &'b [u8]) -> Result<(Text<'a>, Text<'a>), Fault> {
        if block[0] & 0x80 != 0 {
            let (name, value) = self.entry(take_integer(block, 7)?)?;
            return Ok((name.into(), value.into()));
        }
        let name = match take_integer(block, if block[0] & 0x40 != 0 { 6 } else { 4 })? {
            0 => take_string(block)?,
            index => self.entry(index)?.0.into(),
        };
        Ok((name, take_string(block)?))
    }

    fn entry(&self, index: usize) -> Result<(&[u8], &[u8]), Fault> {
        let position = index.checked_sub(1).ok_or(MALFORMED)?;
        if let Some((name, value)) = STATIC_TABLE.get(position) {
            return Ok((name.as_bytes(), value.as_bytes()));
        }
        let (name, value) = self.entries.get(position - STATIC_TABLE.len()).ok_or(MALFORMED)?;
        Ok((name, value))
    }

    fn evict(&mut self) {
        while self.size > self.capacity {
            let Some((name, value)) = self.entries.pop_back() else { break };
            self.size -= name.len() + value.len() + ENTRY_OVERHEAD;
        }
    }
}

type Text<'a> = Cow<'a, [u8]>;

/// Append a field as a literal that no table keeps. Its name and value must each be shorter than 127 bytes.
pub fn encode(block: &mut Vec<u8>, name: &str, value: &str) {
    block.push(0);
    for text in [name, value] {
        assert!(text.len() < 0x7F);
        block.push(text.len() as u8);
        block.extend_from_slice(text.as_bytes());
    }
}

/// Take an integer that starts in the low `bits` of the first byte.
fn take_integer(block: &mut &[u8], bits: u32) -> Result<usize, Fault> {
    let mut next = || {
        let (&byte, rest) = block.split_first().ok_or(MALFORMED)?;
        *block = rest;
        Ok::<_, Fault>(usize::from(byte))
    };
    let all_ones = (1 << bits) - 1;
    let mut value = next()? & all_ones;
    if value < all_ones {
        return Ok(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = next()?;
        value += (byte & 0x7F) << shift;
        if byte & 0x80 == 0 {
            return Ok(value);
        }
    }
    Err(MALFORMED)
}

fn take_string<'a>(block: &mut &'a [u8]) -> Result<Text<'a>, Fault> {
    let is_huffman = block.first().is_some_and(|first| first & 0x80 != 0);
    let length = take_integer(block, 7)?;
    let (text, rest) = block.split_at_checked(length).ok_or(MALFORMED)?;
    *block = rest;
    if !is_huffman {
        return Ok(text.into());
    }
    let mut decoded = Vec::new();
    httlib_huffman::decode(text, &mut decoded, DecoderSpeed::FourBits).map_err(|_| MALFORMED)?;
    // The crate also accepts padding that begins with zeros, which RFC 7541 section 5.2 forbids.
    let code_bits: usize = decoded.iter().map(|&byte| usize::from(ENCODE_TABLE[usize::from(byte)].0)).sum();
    let ones = text.last().map_or(0, |last| last.trailing_ones().min(7) as usize);
    if code_bits + ones < 8 * text.len() {
        return Err(MALFORMED);
    }
    Ok(decoded.into())
}
