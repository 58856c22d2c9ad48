//! Runs one link as a worker does, on an epoll of its own, but with a clock that the test moves.

use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use relay::clock::Time;
use relay::link::{Context, Link, Terms, TICK};
use relay::record::Records;
use relay::socket::Socket;
use relay::stream::{Scratch, Stream};
use relay::syn::Syn;
use rustix::event::{epoll, Timespec};

pub const PORT: u16 = 80;
pub const ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

pub struct Driver {
    pub link: Link,
    pub now: Time,
    /// How far the windows of the pod's other links are said to have grown.
    pub others_growth: u32,
    epoll: Arc<OwnedFd>,
}

impl Driver {
    pub fn new(records: Records, wire: OwnedFd, is_hbone: bool) -> Self {
        let (expiry, note) = (f64::MAX, Vec::new());
        let terms = Terms { pod: 1, address: ADDRESS, peer: ADDRESS, is_hbone, expiry, ping_after: 9.0, note };
        let now = Time::default() + Duration::from_secs(1000);
        let link = Link::new(1, terms, wire, Stream::new(records, Vec::new()), now);
        Self { link, now, others_growth: 0, epoll: Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC).unwrap()) }
    }

    /// Give the link a turn. Returns whether any of its sockets was ready.
    pub fn turn(&mut self) -> bool {
        let mut buffer = [MaybeUninit::uninit(); 64];
        let (events, _) = epoll::wait(&self.epoll, &mut buffer, Some(&Timespec::default())).unwrap();
        self.link.ready.extend(events.iter().map(|&epoll::Event { flags, data, .. }| (data.u64() as u32, flags)));
        let context = Context { epoll: &self.epoll, now: self.now, others_growth: self.others_growth };
        SCRATCH.with_borrow_mut(|scratch| {
            self.link.begin_turn(scratch, &context);
            self.link.end_turn(&mut scratch.batch, &context);
        });
        !events.is_empty()
    }

    /// Give the link turns until its worker would sleep. Returns whether any of its sockets was ready.
    pub fn run(&mut self) -> bool {
        let was_ready = self.turn();
        let busy_turns = (0..1000).position(|_| !self.turn()).expect("the link keeps its worker from sleeping");
        was_ready || busy_turns > 0
    }

    pub fn wait(&mut self, time: Duration) {
        for _ in 0..time.as_millis() / TICK.as_millis() {
            self.now = self.now + TICK;
            self.link.tick(true, self.now);
            self.turn();
        }
    }

    /// As a client, ask for a connection. Returns its stream.
    pub fn request(&mut self) -> u32 {
        let syn = Syn { ends: ((ADDRESS, 40_000).into(), (ADDRESS, PORT).into()), sequence: 1, packet: Vec::new() };
        self.link.request(syn, PORT, self.now, self.now)
    }

    /// Replace the link with one that is made from its serialised state and its descriptors.
    pub fn hand_over(&mut self) {
        self.turn();
        let mut next = Link::from_state(&self.link.state()).expect("its own state can be read");
        for ((_, from), (_, to)) in self.link.sockets().zip(next.sockets()) {
            *to = from.take().map(|socket| Socket::new(socket.into_descriptor()));
        }
        next.resume();
        self.link = next;
        self.turn();
    }
}
