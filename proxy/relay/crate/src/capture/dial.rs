//! The inner connection: from the relay to the pod's application, with the client's address as its source.
//!
//! A tunnel has the same two addresses and the same server port. So that the two never have the same client port too,
//! tunnels come from odd ports above 1023, and inner connections from any other.

use std::io;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use rustix::io::Errno;
use socket2::{TcpKeepalive, Type};

use super::{domain_of, tune_for_pod, Capture, Interface, Mark};
use crate::socket::{Socket, MAX_UNSENT_BYTES};

/// The ports for a client whose own cannot be used, each with how many are tried. Those above Linux's ephemeral range
/// come first, because a client that is un-enrolled later will use that range for direct connections.
const SPARE_PORTS: [(RangeInclusive<u16>, usize); 2] = [(61000..=65535, 8), (32768..=65535, 64)];
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(60));

impl Capture {
    /// Start connecting to the application. The handshake is over on return, unless its backlog is full.
    ///
    /// The server sees the client's own port where that can be, which is always if it is below 1024 and free. A
    /// client port of zero is never used.
    pub fn dial(&self, client: SocketAddr, server: SocketAddr) -> Result<Socket, Errno> {
        let interface = self.interface_like(server.ip()).ok_or(Errno::AFNOSUPPORT)?;
        let own = Some(client.port()).filter(|&port| port != 0 && (port < FIRST_UNPRIVILEGED_PORT || port % 2 == 0));
        let spare =
            SPARE_PORTS.iter().flat_map(|(ports, tries)| (0..*tries).map(|_| fastrand::u16(ports.clone()) & !1));
        for port in own.into_iter().chain(spare) {
            let source = SocketAddr::new(client.ip(), port);
            // The application may have a direct connection on these ports, from before the client's enrolment.
            if self.table.state(server, source, interface.index)?.is_some() {
                continue;
            }
            match self
                .connect(interface, source, server)
                .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
            {
                // A low port is refused to a relay that lacks CAP_NET_BIND_SERVICE.
                Err(Errno::ADDRINUSE | Errno::ADDRNOTAVAIL | Errno::ACCESS) => {}
                dialled => return dialled,
            }
        }
        Err(Errno::ADDRNOTAVAIL)
    }

    /// After a dial, make the socket for the next one. Call it when no client is waiting for the answer any more.
    pub fn prepare_next_dial(&self) {
        for interface in self.interfaces.iter().filter(|interface| interface.wants_spare.take()) {
            interface.spare.set(self.new_socket(interface).ok());
        }
    }

    fn connect(&self, interface: &Interface, source: SocketAddr, destination: SocketAddr) -> io::Result<Socket> {
        let socket = interface.spare.take().map_or_else(|| self.new_socket(interface), Ok)?;
        interface.wants_spare.set(true);
        socket.bind(&source.into())?;
        match socket.connect(&destination.into()) {
            Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => Err(error),
            _ => Ok(Socket::new(socket.into())),
        }
    }

    fn new_socket(&self, &Interface { address, segment_size, .. }: &Interface) -> io::Result<socket2::Socket> {
        let socket = self.namespace.socket(domain_of(address), Type::STREAM, None)?;
        socket.set_mark(Mark::Inner as u32)?;
        socket.set_reuse_address(true)?; // so that the application can still bind this port
        if address.is_ipv4() {
            socket.set_ip_transparent_v4(true)?;
        } else {
            socket.set_ip_transparent_v6(true)?;
        }
        // These match `configure` in proxy/sockets.py, whose options an accepted socket inherits from the listener.
        socket.set_linger(Some(Duration::ZERO))?;
        socket.set_tcp_nodelay(true)?;
        socket.set_out_of_band_inline(true)?;
        socket.set_tcp_notsent_lowat(MAX_UNSENT_BYTES)?;
        socket.set_tcp_keepalive(&KEEPALIVE)?;
        socket.set_tcp_mss(segment_size)?;
        tune_for_pod(&socket)?;
        Ok(socket)
    }
}
