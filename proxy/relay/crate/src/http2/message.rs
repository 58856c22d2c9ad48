//! The headers of a CONNECT and of its response. docs/protocol.md says what each means.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::hpack::{self, Decoder};
use crate::fault::Fault;

pub const OK: u16 = 200;
pub const BAD_GATEWAY: u16 = 502;
pub const SERVICE_UNAVAILABLE: u16 = 503;

/// Room for the longest DNS name, with a port.
const MAX_AUTHORITY: usize = 260;
const SILENT: (&str, &str) = ("watchword-denial", "silent");

/// What we need of a request. The names of the fields are part of the hand-over's format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// Whether it is a well-formed CONNECT, and not one that upgrades to another protocol.
    pub is_connect: bool,
    /// Empty if there is none, or if it is too long or not text.
    pub authority: String,
    /// The client application's port according to the `forwarded` header, or zero.
    pub source_port: u16,
}

/// What we need of a response.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Response {
    /// Zero if the response is malformed.
    pub status: u16,
    /// Whether the client application must hear nothing of a failure.
    pub silent: bool,
}

impl Request {
    pub fn encode(source: SocketAddr, destination: SocketAddr) -> Vec<u8> {
        let mut block = Vec::with_capacity(128);
        hpack::encode(&mut block, ":method", "CONNECT");
        hpack::encode(&mut block, ":authority", &destination.to_string());
        hpack::encode(&mut block, "forwarded", &format!("for=\"{source}\""));
        block
    }

    pub fn decode(decoder: &mut Decoder, block: &[u8]) -> Result<Self, Fault> {
        let mut request = Self::default();
        let is_well_formed = decode_fields(decoder, block, &[":method", ":authority", ":scheme", ":path"], |field| {
            match field {
                (":method", method) => request.is_connect = method == "CONNECT",
                (":authority", authority) if authority.len() <= MAX_AUTHORITY => request.authority = authority.into(),
                ("forwarded", forwarded) => request.source_port = forwarded_port(forwarded).unwrap_or(0),
                _ => {}
            };
        })?;
        request.is_connect &= is_well_formed;
        Ok(request)
    }
}

impl Response {
    pub fn encode(self) -> Vec<u8> {
        const INDEXED_OK: u8 = 0x88;
        if self.status == OK {
            return vec![INDEXED_OK];
        }
        let mut block = Vec::new();
        hpack::encode(&mut block, ":status", &self.status.to_string());
        if self.silent {
            hpack::encode(&mut block, SILENT.0, SILENT.1);
        }
        block
    }

    pub fn decode(decoder: &mut Decoder, block: &[u8]) -> Result<Self, Fault> {
        let mut response = Self::default();
        let is_well_formed = decode_fields(decoder, block, &[":status"], |field| match field {
            (":status", status) if status.len() == 3 => response.status = status.parse().unwrap_or(0),
            SILENT => response.silent = true,
            _ => {}
        })?;
        Ok(if is_well_formed { response } else { Self::default() })
    }
}

/// Call `field` with each field that is text. Returns whether the names are well formed: in lower case, and with only
/// the `allowed` pseudo-headers, each once at most and before the other fields.
fn decode_fields(
    decoder: &mut Decoder,
    block: &[u8],
    allowed: &[&str],
    mut field: impl FnMut((&str, &str)),
) -> Result<bool, Fault> {
    let (mut is_well_formed, mut ruled_out) = (true, 0_u32); // a bit for each of `allowed`
    decoder.decode(block, |name, value| {
        if name.starts_with(b":") {
            let bit = allowed.iter().position(|each| each.as_bytes() == name).map_or(0, |position| 1 << position);
            is_well_formed &= bit & !ruled_out != 0;
            ruled_out |= bit;
        } else {
            is_well_formed &= !name.is_empty() && !name.iter().any(u8::is_ascii_uppercase);
            ruled_out = u32::MAX;
        }
        if let (Ok(name), Ok(value)) = (std::str::from_utf8(name), std::str::from_utf8(value)) {
            field((name, value));
        }
    })?;
    Ok(is_well_formed)
}

fn forwarded_port(forwarded: &str) -> Option<u16> {
    let (client, _) = forwarded.split_once("for=\"")?.1.split_once('"')?;
    client.rsplit_once(':')?.1.parse().ok()
}
