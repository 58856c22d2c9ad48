//! Looking one TCP socket up in a pod, by its two ends (sock_diag).

use std::io;
use std::net::{IpAddr, SocketAddr};

use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, RecvFlags, SendFlags};
use socket2::Type;

use super::{domain_of, Namespace};

pub const SYN_SENT: u8 = 2;
const TIME_WAIT: u8 = 6;
const LISTEN: u8 = 10;

// From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
const AF_NETLINK: i32 = 16;
const NETLINK_SOCK_DIAG: i32 = 4;
const BY_FAMILY: u16 = 20;
const IS_REQUEST: u16 = 1;
const REQUEST_LENGTH: usize = 72;
const TCP: u8 = 6;

pub struct SocketTable(socket2::Socket);

impl SocketTable {
    pub fn open(namespace: &Namespace) -> io::Result<Self> {
        let socket = namespace.socket(AF_NETLINK.into(), Type::RAW, Some(NETLINK_SOCK_DIAG.into()))?;
        // Unless it is connected to the kernel, a pod with CAP_NET_ADMIN can send it answers.
        net::connect(&socket, &SocketAddrNetlink::new(0, 0))?;
        Ok(Self(socket))
    }

    /// The TCP state of the connection with these ends, or None if there is none. One in TIME_WAIT counts as gone.
    ///
    /// With an interface, the kernel finds the sockets that are bound to it as well as those that are not.
    pub fn state(&self, local: SocketAddr, remote: SocketAddr, interface: u32) -> Result<Option<u8>, Errno> {
        let request = [
            &(REQUEST_LENGTH as u32).to_ne_bytes()[..],
            &BY_FAMILY.to_ne_bytes(),
            &IS_REQUEST.to_ne_bytes(),
            &[0; 8],
            &[i32::from(domain_of(local.ip())) as u8, TCP, 0, 0],
            &[0xFF; 4], // in any state
            &local.port().to_be_bytes(),
            &remote.port().to_be_bytes(),
            &padded(local.ip()),
            &padded(remote.ip()),
            &interface.to_ne_bytes(),
            &[0xFF; 8], // with any cookie
        ];
        net::send(&self.0, &request.concat(), SendFlags::empty())?;
        // The kernel has answered by now. Only the start of its answer is needed, and the rest is discarded.
        let mut reply = [0; 20];
        net::recv(&self.0, &mut reply, RecvFlags::empty())?;
        state_in(reply)
    }
}

fn state_in(reply: [u8; 20]) -> Result<Option<u8>, Errno> {
    let [_, _, _, _, low, high, .., a, b, c, d] = reply;
    if u16::from_ne_bytes([low, high]) == BY_FAMILY {
        return Ok(Some(b).filter(|state| ![TIME_WAIT, LISTEN].contains(state)));
    }
    // `Errno::from_raw_os_error` would panic on a number that is no error's.
    let error = io::Error::from_raw_os_error(i32::from_ne_bytes([a, b, c, d]).wrapping_neg());
    match Errno::from_io_error(&error).unwrap_or(Errno::PROTO) {
        Errno::NOENT => Ok(None),
        error => Err(error),
    }
}

fn padded(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => (u128::from(address.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(address) => address.octets(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_with_any_error_number_is_read_without_a_panic() {
        let with_error = |number: i32| state_in([&[0; 16][..], &number.to_ne_bytes()].concat().try_into().unwrap());
        assert_eq!([with_error(-2), with_error(-1)], [Ok(None), Err(Errno::PERM)]);
        assert_eq!([0, 1, -4096, i32::MIN].map(with_error), [Err(Errno::PROTO); 4]);
    }
}
