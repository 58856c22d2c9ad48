//! The netlink message in which the kernel sends its copy of a packet (NFLOG). No I/O.

const PACKET: u16 = 0x400;
const MESSAGE_HEADER: usize = 16;
const NETFILTER_HEADER: usize = 4;
const ATTRIBUTE_HEADER: usize = 4;
const PACKET_HEADER: u16 = 1;
const PAYLOAD: u16 = 9;
const OUTPUT_HOOK: u8 = 3;
const POSTROUTING_HOOK: u8 = 4;

/// The copy in a datagram that has exactly one, if that is of an outgoing packet.
pub fn outgoing_packet(datagram: &[u8]) -> Option<&[u8]> {
    let (&[a, b, c, d, low, high, ..], body) = datagram.split_first_chunk::<MESSAGE_HEADER>()?;
    let length = u32::from_ne_bytes([a, b, c, d]) as usize;
    if u16::from_ne_bytes([low, high]) != PACKET || length.next_multiple_of(4) < datagram.len() {
        return None;
    }
    let (mut attributes, mut is_outgoing) = (body.get(NETFILTER_HEADER..)?, false);
    loop {
        let &[a, b, c, d] = attributes.first_chunk::<ATTRIBUTE_HEADER>()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        match (u16::from_ne_bytes([c, d]), attributes.get(ATTRIBUTE_HEADER..length)?) {
            (PACKET_HEADER, [_, _, OUTPUT_HOOK | POSTROUTING_HOOK, ..]) => is_outgoing = true,
            (PAYLOAD, packet) => return is_outgoing.then_some(packet),
            _ => {}
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}

/// The datagram that the kernel would send for an outgoing packet, which is how a SYN goes back to the agent.
pub fn datagram_of(packet: &[u8]) -> Vec<u8> {
    let mut datagram = vec![0; MESSAGE_HEADER + NETFILTER_HEADER];
    for (kind, value) in [(PACKET_HEADER, &[0, 0, OUTPUT_HOOK, 0][..]), (PAYLOAD, packet)] {
        datagram.extend(((ATTRIBUTE_HEADER + value.len()) as u16).to_ne_bytes());
        datagram.extend(kind.to_ne_bytes());
        datagram.extend(value);
    }
    let length = datagram.len() as u32;
    datagram[..4].copy_from_slice(&length.to_ne_bytes());
    datagram[4..6].copy_from_slice(&PACKET.to_ne_bytes());
    datagram
}
