//! Takes one pod's connections from a held SYN, or from a peer's request, to an application's socket.
//!
//! The agent decides the first connection to a port. With its answer it may leave a *grant* on that link, which lets
//! the relay open further connections to the same port by itself. Whatever no grant covers goes to the agent.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rustix::io::Errno;

use super::channel::Channel;
use super::links::Links;
use super::messages::Event;
use super::reports::queue_report;
use super::turns::{UnderWay, LARGE_BATCH};
use crate::capture::{nflog, tune_for_pod, Capture, Mark};
use crate::clock::Time;
use crate::http2::message::Request;
use crate::link::report::Tally;
use crate::link::{Link, Rebuff, Stage, TICK};
use crate::record::Role;
use crate::socket::Socket;
use crate::syn::{Ends, Syn};

/// How many requests of one link may be waiting for the agent's answer.
const MAX_QUESTIONS: u32 = 16;
/// A SYN that is known to be younger than this counts as still wanted, and the kernel is not asked.
const FRESH_SYN: Duration = Duration::from_millis(20);
/// A worker wakes at every tick. If it has not for this long, it has been stopped, and its queues may be stale.
const LONGEST_SLEEP: Duration = TICK.saturating_add(FRESH_SYN);
/// Bulk transfers to one peer are spread over this many links. proxy/links/pod_links.py has the same number.
const MAX_BULK_LINKS: usize = 4;

#[derive(Default)]
pub struct Pod {
    /// None while no agent has attached the pod. Its open connections go on, and new ones wait.
    pub capture: Option<Capture>,
    /// The IDs of its links, by peer.
    pub links: HashMap<IpAddr, Vec<u32>>,
    /// The endpoints among which to pick, by the Service address that is dialled.
    pub routes: HashMap<SocketAddr, Vec<SocketAddr>>,
    /// How far the windows of its streams have grown.
    pub growth: u32,
    /// The link and stream of each SYN that has been requested. An entry may outlast its request until `tick`.
    held: HashMap<Ends, (u32, u32)>,
    /// Whether its queue of SYNs was empty when last read.
    is_caught_up: bool,
    /// The SYNs that have been answered since then, with their sequence numbers. The queue may hold retransmissions.
    accepted: HashSet<(Ends, u32)>,
    /// How many SYNs have been released to its listeners since they were last read.
    steered: usize,
    under_way: UnderWay,
}

impl Pod {
    pub fn attach(&mut self, capture: Capture) {
        (self.capture, self.is_caught_up) = (Some(capture), false);
    }

    pub fn link_ids(&self) -> Vec<u32> {
        self.links.values().flatten().copied().collect()
    }

    pub fn add_link(&mut self, link: &Link) {
        self.links.entry(link.terms.peer).or_default().push(link.id);
        self.growth += link.growth();
        for (&stream, connection) in link.connections() {
            self.held.extend(connection.syn().map(|syn| (syn.ends, (link.id, stream))));
        }
    }

    pub fn remove_link(&mut self, link: &Link) {
        let ids = self.links.entry(link.terms.peer).or_default();
        ids.retain(|&id| id != link.id);
        if ids.is_empty() {
            self.links.remove(&link.terms.peer);
        }
    }

    /// How many SYNs it may read now.
    pub fn room(&mut self, batch: usize, now: Time) -> usize {
        self.under_way.room(batch, |ends| self.held.contains_key(ends), now)
    }

    /// Read up to `limit` held SYNs. Request those that a grant covers, and pass the others on to the agent.
    ///
    /// `polled_at` is when epoll last reported every socket that was ready.
    pub fn read_syns(&mut self, links: &mut Links, buffer: &mut [u8], limit: usize, polled_at: Time, now: Time) {
        let is_fresh = self.is_caught_up && now - polled_at < LONGEST_SLEEP;
        self.is_caught_up = false;
        for _ in 0..limit {
            let Some(datagram) = self.capture.as_ref().and_then(|capture| capture.read_syns(buffer)) else {
                self.is_caught_up = true;
                self.accepted.clear();
                return;
            };
            let syn = nflog::outgoing_packet(datagram).and_then(Syn::parse);
            if !syn.is_some_and(|syn| {
                self.is_retransmission(&syn, links, now) || self.use_grant(syn, is_fresh, links, now)
            }) {
                self.capture.iter().for_each(|capture| capture.forward(datagram));
            }
        }
    }

    /// Request a connection that the agent has allowed. Returns false if none was requested.
    pub fn open(&mut self, syn: Syn, id: u32, port: u16, links: &mut Links, held_since: Time) -> bool {
        let now = Time::now();
        if self.is_retransmission(&syn, links, now) {
            return false;
        }
        let (Some(capture), Some(link)) = (&self.capture, links.change(id)) else { return false };
        if !capture.is_waiting(syn.ends) {
            return false;
        }
        if link.role() != Role::Client || link.connections().len() as u32 >= link.capacity(now) {
            link.turned_back.push((syn, Rebuff::Retry));
            return false;
        }
        self.held.insert(syn.ends, (id, link.request(syn, port, held_since, now)));
        true
    }

    /// Accept from a listener. A connection that the relay has not steered is the agent's.
    pub fn accept(&mut self, listener: usize, pod: u64, links: &mut Links, agent: &mut Channel) -> Result<(), Errno> {
        // An accept that finds nothing is not cheap, so try only for those that are expected. Epoll reports any more.
        for _ in 0..std::mem::take(&mut self.steered).clamp(1, LARGE_BATCH) {
            let Some((socket, ends)) = self.capture.as_ref().map_or(Ok(None), |own| own.accept(listener))? else {
                break;
            };
            let held = self.held.get(&ends).and_then(|&(id, stream)| Some((links.change(id)?, stream)));
            match held.filter(|(link, stream)| matches!(stage_of(link, *stream), Some(Stage::Steered(_)))) {
                Some((link, stream)) => {
                    let _ = tune_for_pod(&socket);
                    let now = Time::now();
                    self.accepted.extend(link.connections()[&stream].syn().map(|syn| (syn.ends, syn.sequence)));
                    link.take_accepted(stream, Socket::new(socket), now);
                    self.held.remove(&ends);
                }
                // These are reset. A pod that dials the listener itself must not fill the channel that all pods share.
                None if agent.is_stalled() || ends.1.ip().is_loopback() => {}
                None => agent.queue(&Event::Accepted { pod }, Some(socket)),
            }
        }
        Ok(())
    }

    /// Take up to `limit` steps of a link's connections that need the pod's sockets. Returns whether any is left.
    pub fn serve(&mut self, link: &mut Link, agent: Option<&mut Channel>, limit: usize, now: Time) -> bool {
        let (Some(capture), Some(agent)) = (&self.capture, agent) else {
            // A link that drains will not see its pod attached again, so its requests must go elsewhere.
            while let Some(stream) = link.is_draining().then(|| link.needs_pod.pop_front()).flatten() {
                link.turn_away(stream, now);
            }
            return false;
        };
        for _ in 0..limit {
            let Some(stream) = (link.questions < MAX_QUESTIONS).then(|| link.needs_pod.pop_front()).flatten() else {
                return false;
            };
            let Some(connection) = link.connections().get(&stream) else { continue };
            match &connection.stage {
                Stage::Answered(syn) if now - connection.held_since < FRESH_SYN || capture.is_waiting(syn.ends) => {
                    capture.release(syn, Mark::Outbound);
                    link.note_steered(stream, now);
                    self.steered += 1;
                }
                Stage::Answered(_) => link.cancel(stream, now),
                Stage::Asked(request) => match granted_port(link, request) {
                    Some(port) => {
                        link.tally.opened += 1;
                        self.admit(link, stream, port, now);
                    }
                    None => {
                        // The agent decides on exact counts, and logs in order, only if it has the news first.
                        let request = &request.clone();
                        if link.tally != Tally::default() {
                            let status = link.status(now);
                            queue_report(agent, link, &status);
                        }
                        agent.queue(&Event::Asked { link: link.id, stream, request }, None);
                        link.questions += 1;
                    }
                },
                _ => {}
            }
        }
        !link.needs_pod.is_empty() && link.questions < MAX_QUESTIONS
    }

    /// Dial the application for a request. Returns false if the request is no longer waiting.
    pub fn admit(&self, link: &mut Link, stream: u32, port: u16, now: Time) -> bool {
        let (Some(capture), Some(request)) = (&self.capture, link.asked(stream)) else { return false };
        // Some servers trust a low port, so a peer outside the cluster does not get to choose one.
        let client = SocketAddr::new(link.terms.peer, if link.terms.is_hbone { 0 } else { request.source_port });
        let dialled = capture.dial(client, SocketAddr::new(link.terms.address, port));
        link.admit(stream, port, dialled, now);
        true
    }

    /// Answer the SYNs whose requests have failed, or have the agent decide them again.
    pub fn turn_back(&mut self, link: &mut Link) {
        for (syn, rebuff) in link.turned_back.drain(..) {
            match (self.capture.as_ref().filter(|capture| capture.is_waiting(syn.ends)), rebuff) {
                (None, _) => {}
                (Some(capture), Rebuff::Refused) => capture.release(&syn, Mark::Refuse),
                (Some(capture), Rebuff::Unreachable) => capture.release(&syn, Mark::Unreachable),
                (Some(capture), Rebuff::Retry) => capture.forward(&nflog::datagram_of(&syn.packet)),
            }
        }
    }

    /// An application that gives up a `connect()` sends nothing, so look up the SYNs that have waited long.
    pub fn tick(&mut self, links: &mut Links, now: Time) {
        let capture = self.capture.as_ref();
        self.held.retain(|&ends, &mut (id, stream)| {
            let Some(link) = links.change(id) else { return false };
            let Some(connection) = link.connections().get(&stream).filter(|each| each.syn().is_some()) else {
                return false;
            };
            let is_due = matches!(connection.stage, Stage::Requested(_)) && now - connection.held_since > FRESH_SYN;
            let is_abandoned = is_due && capture.is_some_and(|capture| !capture.is_waiting(ends));
            if is_abandoned {
                link.cancel(stream, now);
            }
            !is_abandoned
        });
        self.held.shrink_to(2 * self.held.len());
    }

    /// Whether this very SYN has been requested already. An earlier one with the same ports is cancelled.
    fn is_retransmission(&mut self, syn: &Syn, links: &mut Links, now: Time) -> bool {
        if self.accepted.contains(&(syn.ends, syn.sequence)) {
            return true;
        }
        let Some((link, stream)) = self.held.get(&syn.ends).and_then(|&(id, stream)| Some((links.change(id)?, stream)))
        else {
            return false;
        };
        let Some(earlier) = link.connections().get(&stream).and_then(|connection| connection.syn()) else {
            return false;
        };
        if earlier.sequence != syn.sequence {
            link.cancel(stream, now);
            return false;
        }
        if let (Some(Stage::Steered(_)), Some(capture)) = (stage_of(link, stream), &self.capture) {
            capture.release(syn, Mark::Outbound); // the released SYN or its answer was lost
        }
        true
    }

    /// Returns false if no grant covers this SYN. Unless it `is_fresh`, its client may no longer be waiting.
    fn use_grant(&mut self, syn: Syn, is_fresh: bool, links: &mut Links, now: Time) -> bool {
        let (client, dialled) = syn.ends;
        let Some(capture) = self.capture.as_ref().filter(|capture| capture.has_address(client.ip())) else {
            return false;
        };
        let endpoint = self.routes.get(&dialled).and_then(fastrand::choice).copied().unwrap_or(dialled);
        let Some(link) = self.granted_link(endpoint, links, now).and_then(|id| links.change(id)) else {
            // The agent picks afresh. If the route stayed, the endpoints that have links would get more than their share.
            self.routes.remove(&dialled);
            return false;
        };
        if is_fresh || capture.is_waiting(syn.ends) {
            link.tally.opened += 1;
            self.under_way.add(syn.ends, now);
            self.held.insert(syn.ends, (link.id, link.request(syn, endpoint.port(), now, now)));
        }
        true
    }

    /// The least loaded link with a grant for this endpoint. None also if each carries bulk, and another may be dialled.
    fn granted_link(&self, endpoint: SocketAddr, links: &Links, now: Time) -> Option<u32> {
        let has_room = |link: &&Link| {
            let most = link.granted(endpoint.port()).min(link.capacity(now));
            link.role() == Role::Client && (link.connections().len() as u32) < most
        };
        let usable = self.links.get(&endpoint.ip())?.iter().filter_map(|&id| links.get(id)).filter(has_room);
        let best = usable.clone().min_by_key(|link| (link.is_busy(), link.connections().len()))?;
        (!best.is_busy() || usable.count() >= MAX_BULK_LINKS).then_some(best.id)
    }
}

/// The port of a request that a grant covers. It must name the very address that the link was dialled to.
fn granted_port(link: &Link, request: &Request) -> Option<u16> {
    let target: SocketAddr = request.authority.parse().ok()?;
    let most = link.granted(target.port());
    let is_plain = request.is_connect && target == SocketAddr::new(link.terms.address, target.port());
    (is_plain && link.connections().len() as u32 <= most && !link.is_expired()).then_some(target.port())
}

fn stage_of(link: &Link, stream: u32) -> Option<&Stage> {
    link.connections().get(&stream).map(|connection| &connection.stage)
}
