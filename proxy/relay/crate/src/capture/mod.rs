//! The relay's sockets in one captured pod: reading its held SYNs, releasing them, accepting and dialling.
//!
//! The agent writes the pod's rules, and proxy/capture/ describes them. This is the part of that folder which a
//! connection needs once it has been allowed.

mod dial;
mod lookup;
pub mod nflog;

use std::cell::Cell;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, SocketFlags};
use rustix::thread::{move_into_link_name_space, LinkNameSpaceType};
use socket2::{Domain, Protocol, SockRef, Type};

use self::lookup::SocketTable;
use crate::socket::Socket;
use crate::syn::{Ends, Syn};

/// The marks of proxy/capture/marks.py that the relay uses.
#[derive(Clone, Copy)]
pub enum Mark {
    Refuse = 0x5757_0003,
    Unreachable = 0x5757_0004,
    Outbound = 0x5757_0010,
    Inner = 0x5757_0011,
}

const IPPROTO_RAW: i32 = 255;

thread_local! {
    /// The pod whose network namespace this thread is in, if any. A thread stays there until it needs another, since
    /// it opens no network socket of its own.
    static ENTERED: Cell<Option<u64>> = const { Cell::new(None) };
    static HOME: io::Result<std::fs::File> = std::fs::File::open("/proc/thread-self/ns/net");
}

/// A pod's network namespace.
pub struct Namespace {
    pub inode: u64,
    /// None for the relay's own, as beside a sidecar. Entering that needs no CAP_SYS_ADMIN.
    pub descriptor: Option<OwnedFd>,
}

impl Namespace {
    fn socket(&self, domain: Domain, kind: Type, protocol: Option<Protocol>) -> io::Result<socket2::Socket> {
        if let Some(descriptor) = self.descriptor.as_ref().filter(|_| ENTERED.get() != Some(self.inode)) {
            HOME.with(|_| ()); // it must be opened before the thread first leaves
            move_into_link_name_space(descriptor.as_fd(), Some(LinkNameSpaceType::Network))?;
            ENTERED.set(Some(self.inode));
        }
        socket2::Socket::new(domain, kind.nonblocking(), protocol)
    }
}

impl Drop for Namespace {
    /// Leave the namespace, which could not end while a thread was in it.
    fn drop(&mut self) {
        if ENTERED.get() == Some(self.inode) {
            ENTERED.set(None);
            HOME.with(|home| home.as_ref().map(|home| move_into_link_name_space(home.as_fd(), None)).ok());
        }
    }
}

/// What the relay has for one of a pod's addresses.
struct Interface {
    address: IpAddr,
    /// The index of the link that has the address.
    index: u32,
    segment_size: u32,
    injector: socket2::Socket,
    /// A socket for the next dial, made ahead of time once this address has had a dial.
    spare: Cell<Option<socket2::Socket>>,
    wants_spare: Cell<bool>,
}

pub struct Capture {
    namespace: Namespace,
    /// Where the kernel queues its copies of held SYNs.
    pub syns: Socket,
    /// Where the SYNs go that the agent must decide.
    to_agent: OwnedFd,
    pub listeners: Vec<Socket>,
    interfaces: Vec<Interface>,
    table: SocketTable,
}

impl Capture {
    /// `addresses` has each of the pod's, with the index of its link and the segment size to offer.
    pub fn new(
        namespace: Namespace,
        addresses: &[(IpAddr, u32, u32)],
        syns: OwnedFd,
        to_agent: OwnedFd,
        listeners: Vec<OwnedFd>,
    ) -> io::Result<Self> {
        let mut interfaces = Vec::new();
        for &(address, index, segment_size) in addresses {
            let injector = namespace.socket(domain_of(address), Type::RAW, Some(IPPROTO_RAW.into()))?;
            interfaces.push(Interface {
                address,
                index,
                segment_size,
                injector,
                spare: Cell::new(None),
                wants_spare: Cell::new(false),
            });
        }
        let (table, listeners) = (SocketTable::open(&namespace)?, listeners.into_iter().map(Socket::shared).collect());
        Ok(Self { namespace, syns: Socket::shared(syns), to_agent, listeners, interfaces, table })
    }

    /// Whether this is an address of the pod's own, and not one of a container that runs inside it.
    pub fn has_address(&self, address: IpAddr) -> bool {
        self.interfaces.iter().any(|interface| interface.address == address)
    }

    /// The next datagram of copies, if there is one.
    pub fn read_syns<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let (count, _) = net::recv(&self.syns, &mut *buffer, RecvFlags::DONTWAIT).ok()?;
        Some(&buffer[..count])
    }

    /// Pass a datagram of copies on to the agent. If its queue is full they are lost, and their senders retransmit.
    pub fn forward(&self, datagram: &[u8]) {
        let _ = net::send(&self.to_agent, datagram, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    /// Whether the client of an outgoing SYN is still in `connect()`. One inside a container cannot be looked up.
    pub fn is_waiting(&self, (client, server): Ends) -> bool {
        let own = self.interfaces.iter().find(|interface| interface.address == client.ip());
        own.is_none_or(|own| self.table.state(client, server, own.index) == Ok(Some(lookup::SYN_SENT)))
    }

    /// Send a held SYN again, with a mark for the pod's rules. After a loss, its client retransmits it.
    pub fn release(&self, syn: &Syn, mark: Mark) {
        let destination = SocketAddr::new(syn.ends.1.ip(), 0);
        if let Some(Interface { injector, .. }) = self.interface_like(destination.ip()) {
            let _ = injector.set_mark(mark as u32).and_then(|()| injector.send_to(&syn.packet, &destination.into()));
        }
    }

    /// Accept a steered connection, and return it with the ends of its SYN. None if none waits.
    pub fn accept(&self, listener: usize) -> Result<Option<(OwnedFd, Ends)>, Errno> {
        let Some(listener) = self.listeners.get(listener) else { return Ok(None) };
        let (socket, client) = match net::acceptfrom_with(listener, SocketFlags::CLOEXEC) {
            Err(Errno::AGAIN | Errno::CONNABORTED) => return Ok(None),
            accepted => accepted?,
        };
        let ends = (client.ok_or(Errno::INVAL)?.try_into()?, net::getsockname(&socket)?.try_into()?);
        Ok(Some((socket, ends)))
    }

    fn interface_like(&self, address: IpAddr) -> Option<&Interface> {
        self.interfaces.iter().find(|interface| interface.address.is_ipv4() == address.is_ipv4())
    }
}

/// Choose the simplest congestion control for a socket whose packets never leave the pod. Nothing is congested there,
/// and an algorithm that paces, such as BBR, costs a timer for each packet.
pub fn tune_for_pod(socket: &impl AsFd) -> io::Result<()> {
    SockRef::from(socket).set_tcp_congestion(b"reno")
}

fn domain_of(address: IpAddr) -> Domain {
    Domain::for_address(SocketAddr::new(address, 0))
}
