//! One thread's event loop.
//!
//! A round waits on a level-triggered epoll, notes which sockets of which links are ready, and then gives each of those
//! links one turn. So the data of all a link's streams leaves in one system call, and the busier the worker is, the
//! less each message costs. A panic in a turn ends that link alone.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::panic::{catch_unwind, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::{self, EventFlags};
use rustix::event::Timespec;
use rustix::io::{self, Errno};
use rustix::time::{timerfd_create, timerfd_settime, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use super::channel::{Channel, MAX_PACKET};
use super::links::{Entry, Links};
use super::pod::Pod;
use super::polling::Polling;
use super::reports::queue_report;
use super::turns::{Turns, UNDER_WAY_FOR};
use crate::capture::Capture;
use crate::clock::Time;
use crate::link::report::Status;
use crate::link::{Context, Link, TICK};
use crate::plain::Plain;
use crate::socket::Socket;
use crate::stream::Scratch;

/// Grants lapse when the agent has sent no heartbeat for this long.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(30);
/// New and closed connections are reported at most this often, so that one wake-up of the agent logs many.
const REPORT_INTERVAL: Duration = Duration::from_millis(50);
const EVENTS_PER_WAIT: usize = 256;

// Epoll tokens. A link's have its ID, which is never zero, in bits 32 to 62. A pod's have bit 63, and its inode above
// two bits that say which socket: the SYNs', or a listener.
const LISTENER: u64 = 0;
const AGENT: u64 = 1;
const TICKER: u64 = 2;
const REPORT_TIMER: u64 = 3;
const POD: u64 = 1 << 63;
pub(super) const MAX_LINK_ID: u32 = u32::MAX >> 1;

pub struct Worker {
    pub(super) index: u64,
    pub(super) count: u64,
    /// Set while it has no agent and no link, so that the process may exit.
    is_idle: Arc<AtomicBool>,
    pub(super) epoll: Arc<OwnedFd>,
    pub(super) listener: Option<Socket>,
    ticker: Socket,
    report_timer: Socket,
    pub(super) agent: Option<Channel>,
    /// Whether the links must end with this agent, since no other will look after them.
    pub(super) ends_with_agent: bool,
    pub(super) heartbeat: Time,
    pub(super) pods: BTreeMap<u64, Pod>,
    pub(super) links: Links,
    pub(super) plains: BTreeMap<u32, Plain>,
    /// The links that have opened or closed connections since their last report.
    pub(super) unreported: BTreeSet<u32>,
    pub(super) reported_at: Time,
    /// When epoll last reported every socket that was ready.
    polled_at: Time,
    turns: Turns,
    /// The pods that have SYNs to read and no room for them. Epoll does not watch their queues.
    paused: BTreeSet<u64>,
    pub(super) scratch: Scratch,
    pub(super) packet: Box<[u8]>,
}

impl Worker {
    /// Worker `index` of `count`, which agents reach through `listener`.
    pub fn listening(index: u64, count: u64, listener: OwnedFd, is_idle: Arc<AtomicBool>) -> io::Result<Self> {
        Ok(Self { index, count, listener: Some(Socket::shared(listener)), ..Self::new(is_idle)? })
    }

    /// A relay's only worker, whose links end with the agent at the other end of this socket.
    pub fn connected(agent: OwnedFd, is_idle: Arc<AtomicBool>) -> io::Result<Self> {
        Ok(Self { agent: Some(Channel::new(Socket::shared(agent))), ends_with_agent: true, ..Self::new(is_idle)? })
    }

    fn new(is_idle: Arc<AtomicBool>) -> io::Result<Self> {
        let timer = || timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK);
        Ok(Self {
            index: 0,
            count: 1,
            is_idle,
            epoll: Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?),
            listener: None,
            ticker: Socket::shared(timer()?),
            report_timer: Socket::shared(timer()?),
            agent: None,
            ends_with_agent: false,
            heartbeat: Time::default(),
            pods: BTreeMap::new(),
            links: Links::default(),
            plains: BTreeMap::new(),
            unreported: BTreeSet::new(),
            reported_at: Time::default(),
            polled_at: Time::default(),
            turns: Turns::default(),
            paused: BTreeSet::new(),
            scratch: Scratch::default(),
            packet: vec![0; MAX_PACKET].into(),
        })
    }

    /// Returns only if the epoll or a timer fails.
    pub fn run(&mut self) -> io::Result<()> {
        self.ticker.set_interest(&self.epoll, TICKER, true, false)?;
        self.report_timer.set_interest(&self.epoll, REPORT_TIMER, true, false)?;
        set_timer(&self.ticker, TICK, TICK)?;
        self.listen()?;
        let mut buffer = [MaybeUninit::uninit(); EVENTS_PER_WAIT];
        let (mut polling, mut now) = (Polling::default(), Time::now());
        loop {
            self.flush_to_agent();
            self.is_idle.store(
                self.agent.is_none() && self.links.entries.is_empty() && self.plains.is_empty(),
                Ordering::Relaxed,
            );
            self.resume_pods(now);
            let timeout = if !self.links.due.is_empty() || polling.should_poll(now) {
                Some(Timespec::default())
            } else {
                UNDER_WAY_FOR.try_into().ok().filter(|_| !self.paused.is_empty())
            };
            let events = match epoll::wait(&self.epoll, &mut buffer, timeout.as_ref()) {
                Err(Errno::INTR) => continue,
                result => result?.0,
            };
            let began = Time::now();
            if events.is_empty() && self.links.due.is_empty() {
                std::thread::yield_now(); // the application whose reply is awaited may need this processor
                now = Time::now();
                polling.note_yield(began, now);
                continue;
            }
            let has_all = events.len() < EVENTS_PER_WAIT;
            for &mut epoll::Event { flags, data, .. } in events {
                self.dispatch(data.u64(), flags, began)?;
            }
            self.polled_at = if has_all { began } else { self.polled_at };
            self.take_turns(began);
            now = Time::now();
            polling.note_work(began, now);
        }
    }

    fn dispatch(&mut self, token: u64, flags: EventFlags, now: Time) -> io::Result<()> {
        match token {
            LISTENER => self.accept_caller(),
            AGENT => self.read_commands(now),
            TICKER => return self.tick(now),
            REPORT_TIMER => {
                let _ = io::read(&self.report_timer, &mut [0; 8]);
                self.report_unreported(now);
            }
            POD.. => self.serve_pod((token & !POD) >> 2, token as usize & 3, now)?,
            _ => match self.links.change((token >> 32) as u32) {
                Some(link) => link.ready.push((token as u32, flags)),
                None => self.serve_plain((token >> 32) as u32, now),
            },
        }
        Ok(())
    }

    fn serve_pod(&mut self, inode: u64, socket: usize, now: Time) -> io::Result<()> {
        let (Some(pod), Some(agent)) = (self.pods.get_mut(&inode), &mut self.agent) else { return Ok(()) };
        let Some(listener) = socket.checked_sub(1) else {
            let room = pod.room(self.turns.batch_for(inode, now), now);
            pod.read_syns(&mut self.links, &mut self.packet, room, self.polled_at, now);
            return match &mut pod.capture {
                Some(capture) if room == 0 => {
                    self.paused.insert(inode);
                    capture.syns.set_interest(&self.epoll, 0, false, false)
                }
                _ => Ok(()),
            };
        };
        // With no descriptor left, the listener would stay readable and the loop would spin. It rests until `tick`.
        match (pod.accept(listener, inode, &mut self.links, agent), &mut pod.capture) {
            (Err(_), Some(capture)) => capture.listeners[listener].set_interest(&self.epoll, 0, false, false),
            _ => Ok(()),
        }
    }

    /// Watch the queue of each paused pod again, once it has room.
    fn resume_pods(&mut self, now: Time) {
        for inode in std::mem::take(&mut self.paused) {
            if self.pods.get_mut(&inode).is_some_and(|pod| pod.room(self.turns.batch_for(inode, now), now) == 0) {
                self.paused.insert(inode);
            } else {
                let _ = self.listen_to_pod(inode); // tried again at the next tick
            }
        }
    }

    /// Register the sockets on which something new can arrive: the worker's own listener, and those of its pods.
    fn listen(&mut self) -> io::Result<()> {
        if let Some(listener) = &mut self.listener {
            listener.set_interest(&self.epoll, LISTENER, true, false)?;
        }
        for inode in self.pods.keys().copied().collect::<Vec<_>>() {
            let _ = self.listen_to_pod(inode); // tried again at the next tick
        }
        Ok(())
    }

    pub(super) fn listen_to_pod(&mut self, inode: u64) -> io::Result<()> {
        let Some(capture) = self.pods.get_mut(&inode).and_then(|pod| pod.capture.as_mut()) else { return Ok(()) };
        for (number, socket) in (0..4).zip(std::iter::once(&mut capture.syns).chain(&mut capture.listeners)) {
            socket.set_interest(&self.epoll, POD | inode << 2 | number, true, false)?;
        }
        Ok(())
    }

    pub(super) fn rest_listener(&mut self) {
        let _ = self.listener.as_mut().map(|listener| listener.set_interest(&self.epoll, LISTENER, false, false));
    }

    fn tick(&mut self, now: Time) -> io::Result<()> {
        let _ = io::read(&self.ticker, &mut [0; 8]);
        // One tick early, so that no grant is used after the timeout.
        let (has_agent, has_lapsed) = (self.agent.is_some(), now - self.heartbeat > HEARTBEAT_TIMEOUT - TICK);
        self.links.change_all(|link| {
            link.tick(has_agent, now);
            if has_lapsed {
                link.grants.clear();
            }
        });
        self.pods.retain(|_, pod| pod.capture.is_some() || !pod.links.is_empty());
        self.pods.values_mut().for_each(|pod| pod.tick(&mut self.links, now));
        self.tick_plains(now);
        self.listen()
    }

    /// Give each link that is due its turn.
    pub(super) fn take_turns(&mut self, now: Time) {
        for id in std::mem::take(&mut self.links.due) {
            let Some(Entry { link, charged, is_due, is_awaited, reported }) =
                self.links.entries.get_mut(&id).map(Box::as_mut)
            else {
                continue;
            };
            let pod = self.pods.entry(link.terms.pod).or_default();
            let context = Context { epoll: &self.epoll, now, others_growth: pod.growth - *charged };
            let turn = AssertUnwindSafe(|| {
                link.begin_turn(&mut self.scratch, &context);
                let limit = if link.needs_pod.is_empty() { 0 } else { self.turns.batch_for(link.terms.pod, now) };
                let has_more = pod.serve(link, self.agent.as_mut(), limit, now);
                link.end_turn(&mut self.scratch.batch, &context);
                pod.capture.iter().for_each(Capture::prepare_next_dial);
                has_more
            });
            *is_due = catch_unwind(turn).unwrap_or_else(|_| {
                link.abort(false, now);
                false
            });
            (pod.growth, *charged) = (context.others_growth + link.growth(), link.growth());
            if *is_due {
                self.links.due.push(id);
            }

            // The agent must know of a change before it gets the SYNs that the change has turned back.
            let has_awaited_outcome = !link.tally.outcomes.is_empty() && std::mem::take(is_awaited);
            let is_urgent = has_awaited_outcome || link.status(now) != *reported || !link.turned_back.is_empty();
            let has_news = link.tally.closed > 0 || link.tally.opened > 0 || !link.tally.outcomes.is_empty();
            if is_urgent {
                self.report(id, now);
                self.flush_to_agent();
                self.finish_turn(id);
            } else if has_news && self.unreported.insert(id) && self.unreported.len() == 1 {
                let delay = (self.reported_at + REPORT_INTERVAL - now).max(REPORT_INTERVAL / 10);
                let _ = set_timer(&self.report_timer, delay, Duration::ZERO); // or else the next `Sync` reports it
            }
        }
    }

    fn finish_turn(&mut self, id: u32) {
        let Some(Entry { link, .. }) = self.links.entries.get_mut(&id).map(Box::as_mut) else { return };
        self.pods.entry(link.terms.pod).or_default().turn_back(link);
        if link.has_ended() {
            self.remove_link(id, Time::now());
        }
    }

    /// Whether a new link may have this ID.
    pub(super) fn is_free(&self, id: u32) -> bool {
        (1..=MAX_LINK_ID).contains(&id) && self.links.get(id).is_none() && !self.plains.contains_key(&id)
    }

    pub(super) fn add_link(&mut self, link: Link) {
        self.pods.entry(link.terms.pod).or_default().add_link(&link);
        let (id, charged) = (link.id, link.growth());
        self.links
            .entries
            .insert(id, Entry { link, reported: Status::default(), charged, is_due: false, is_awaited: false }.into());
        self.links.change(id);
    }

    /// Take a link out, and tell the agent that it has ended here.
    pub(super) fn remove_link(&mut self, id: u32, now: Time) -> Option<Link> {
        let Entry { mut link, charged, .. } = *self.links.entries.remove(&id)?;
        let pod = self.pods.entry(link.terms.pod).or_default();
        pod.remove_link(&link);
        pod.growth -= charged;
        if let Some(agent) = &mut self.agent {
            let status = Status { ended: true, capacity: 0, ..link.status(now) };
            queue_report(agent, &mut link, &status);
        }
        Some(link)
    }

    fn flush_to_agent(&mut self) {
        let Some(agent) = &mut self.agent else { return };
        if agent
            .flush()
            .and_then(|()| agent.socket.set_interest(&self.epoll, AGENT, true, agent.is_backed_up()))
            .is_err()
        {
            self.lose_agent();
        }
    }

    /// With no agent there is no grant, and the pods' sockets are free for the next. Open connections go on.
    pub(super) fn lose_agent(&mut self) {
        self.agent = None;
        for pod in self.pods.values_mut() {
            pod.capture = None;
            pod.routes.clear();
        }
        self.links.change_all(Link::forget_agent);
        if std::mem::take(&mut self.ends_with_agent) {
            self.abort_all();
        }
    }

    pub(super) fn abort_all(&mut self) {
        let now = Time::now();
        self.links.change_all(|link| link.abort(false, now));
        while let Some(&id) = self.plains.keys().next() {
            self.remove_plain(id);
        }
    }
}

fn set_timer(timer: &Socket, first: Duration, then_every: Duration) -> io::Result<()> {
    let (Ok(it_value), Ok(it_interval)) = (first.try_into(), then_every.try_into()) else { return Err(Errno::INVAL) };
    timerfd_settime(timer, TimerfdTimerFlags::empty(), &Itimerspec { it_interval, it_value }).map(drop)
}
