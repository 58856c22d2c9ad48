use relay::capture::nflog::{datagram_of, outgoing_packet};
use relay::syn::Syn;

use super::hex;

// From port 40000 to port 80, with an option, a partial checksum and four bytes of Fast Open data.
const TCP: &str = "9c40 0050 01020304 00000000 6002 faf0 1234 0000 020405b4 deadbeef";
const IPV4: &str = "4500 0030 0001 4000 4006 0000 0a000001 0a000002";
const IPV4_WITH_OPTIONS: &str = "4600 0034 0001 4000 4006 0000 0a000001 0a000002 01010100";
const IPV6: &str = "60000000 001c 06 40 fd000000000000000000000000000001 fd000000000000000000000000000002";

fn packet(ip: &str) -> Vec<u8> {
    [hex(ip), hex(TCP)].concat()
}

#[test]
fn a_syn_is_rebuilt_without_its_data_and_with_a_valid_checksum() {
    for (ip, client, server, addresses, length_at, length) in [
        (IPV4, "10.0.0.1:40000", "10.0.0.2:80", 12..20, 2, 44),
        (IPV4_WITH_OPTIONS, "10.0.0.1:40000", "10.0.0.2:80", 12..20, 2, 48),
        (IPV6, "[fd00::1]:40000", "[fd00::2]:80", 8..40, 4, 24),
    ] {
        let syn = Syn::parse(&packet(ip)).unwrap();
        assert_eq!((syn.ends, syn.sequence), ((client.parse().unwrap(), server.parse().unwrap()), 0x0102_0304));
        let tcp = &syn.packet[hex(ip).len()..];
        assert_eq!((tcp.len(), &syn.packet[length_at..][..2]), (24, &[0, length][..]));

        let summed = [&syn.packet[addresses], &[0, 6, 0, 24], tcp].concat();
        let sum: u32 = summed.chunks(2).map(|word| u32::from(word[0]) << 8 | u32::from(word[1])).sum();
        assert_eq!(sum % 0xFFFF, 0);
        assert_eq!(Syn::parse(&syn.packet), Some(syn));
    }
}

#[test]
fn only_whole_ip_and_tcp_headers_are_a_syn() {
    for whole in [IPV4, IPV4_WITH_OPTIONS, IPV6].map(packet) {
        assert!((0..whole.len() - 4).all(|end| Syn::parse(&whole[..end]).is_none()));
    }
    for (ip, at, byte, what) in [
        (IPV4, 0, 0x55, "another version"),
        (IPV4, 0, 0x44, "a short IP header"),
        (IPV4, 9, 17, "UDP"),
        (IPV4, 32, 0x40, "a short TCP header"),
        (IPV4, 32, 0xF0, "a TCP header that is longer than the copy"),
        (IPV6, 6, 0, "an IPv6 extension"),
    ] {
        let mut changed = packet(ip);
        changed[at] = byte;
        assert_eq!(Syn::parse(&changed), None, "{what}");
    }
}

/// A datagram as the kernel lays it out, with an attribute that needs padding before the packet.
fn logged(hook: u8, packet: &[u8]) -> Vec<u8> {
    let mut body = vec![2, 0, 0x16, 0x7D];
    for (kind, value) in [(1_u16, &[8, 0, hook, 0][..]), (10, &[0]), (9, packet)] {
        body.extend([&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat());
        body.resize(body.len().next_multiple_of(4), 0);
    }
    [&(16 + body.len() as u32).to_ne_bytes()[..], &0x400_u16.to_ne_bytes(), &[0; 10], &body].concat()
}

#[test]
fn only_a_lone_copy_of_an_outgoing_packet_is_taken_from_a_datagram() {
    let (input, output, postrouting, packet) = (1, 3, 4, &b"a packet!"[..]);
    for datagram in [logged(output, packet), logged(postrouting, packet), datagram_of(packet)] {
        assert_eq!(outgoing_packet(&datagram), Some(packet));
        assert_eq!(outgoing_packet(&datagram.repeat(2)), None);
        assert!((0..datagram.len() - 3).all(|end| outgoing_packet(&datagram[..end]).is_none()));
    }
    assert_eq!(outgoing_packet(&logged(input, packet)), None);
}

/// A pod that may change its own rules can have anything logged, and the relay parses that outside any link's turn.
#[test]
fn no_damage_to_a_datagram_causes_a_panic() {
    for datagram in [IPV4, IPV6].map(|ip| logged(3, &packet(ip))) {
        for (at, byte) in (0..datagram.len()).flat_map(|at| (0..=255).map(move |byte| (at, byte))) {
            let mut damaged = datagram.clone();
            damaged[at] = byte;
            outgoing_packet(&damaged).and_then(Syn::parse);
        }
    }
}
