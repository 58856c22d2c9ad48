//! A held SYN, parsed from the kernel's copy and rebuilt as a packet that can be sent again. No I/O.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

const TCP: u8 = 6;
const IPV4_HEADER: usize = 20;
const IPV6_HEADER: usize = 40;
const MIN_TCP_HEADER: usize = 20;
const CHECKSUM: std::ops::Range<usize> = 16..18;

/// The addresses and ports of a connection: the client's, and those that it dialled.
pub type Ends = (SocketAddr, SocketAddr);

/// The first packet of a TCP connection. The names of the fields are part of the hand-over's format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Syn {
    pub ends: Ends,
    /// A retransmission has the same one, and a new `connect()` from the same port has another.
    pub sequence: u32,
    /// The IP and TCP headers alone. The data of a Fast Open SYN is left off, and its client sends that again.
    #[serde(with = "serde_bytes")]
    pub packet: Vec<u8>,
}

impl Syn {
    /// None unless the copy starts with an IP header and a whole TCP header. The agent reads any other, such as one
    /// with IPv6 extensions.
    pub fn parse(copy: &[u8]) -> Option<Self> {
        let version = copy.first()? >> 4;
        let (ip_length, protocol, addresses) = match version {
            4 => (usize::from(copy[0] & 0xF) * 4, *copy.get(9)?, copy.get(12..IPV4_HEADER)?),
            6 => (IPV6_HEADER, *copy.get(6)?, copy.get(8..IPV6_HEADER)?),
            _ => return None,
        };
        let tcp_length = usize::from(copy.get(ip_length + 12)? >> 4) * 4;
        if protocol != TCP || ip_length < IPV4_HEADER || tcp_length < MIN_TCP_HEADER {
            return None;
        }
        let mut packet = copy.get(..ip_length + tcp_length)?.to_vec();
        let (ip, tcp) = packet.split_at_mut(ip_length);
        if version == 4 {
            ip[2..4].copy_from_slice(&((ip_length + tcp_length) as u16).to_be_bytes());
        // the kernel sums this header
        } else {
            ip[4..6].copy_from_slice(&(tcp_length as u16).to_be_bytes());
        }
        // The copy's checksum may be only the partial sum that was left for the network card to finish.
        tcp[CHECKSUM].fill(0);
        let total = sum_of_words(addresses) + sum_of_words(tcp) + u32::from(TCP) + tcp_length as u32;
        tcp[CHECKSUM].copy_from_slice(&((0xFFFF - total % 0xFFFF) as u16).to_be_bytes());

        let (source, destination) = addresses.split_at(addresses.len() / 2);
        let port = |at: usize| u16::from_be_bytes([tcp[at], tcp[at + 1]]);
        let ends = ((address(source)?, port(0)).into(), (address(destination)?, port(2)).into());
        let sequence = u32::from_be_bytes([tcp[4], tcp[5], tcp[6], tcp[7]]);
        Some(Self { ends, sequence, packet })
    }
}

fn sum_of_words(bytes: &[u8]) -> u32 {
    bytes.chunks_exact(2).map(|word| u32::from(u16::from_be_bytes([word[0], word[1]]))).sum()
}

fn address(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}
