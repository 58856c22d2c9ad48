//! Carries out what the agent says. proxy/links/messages.py describes each command.

use std::error::Error;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::sockopt::{set_socket_timeout, Timeout};
use rustix::net::{self, RecvFlags, SocketFlags};
use zeroize::Zeroize;

use super::channel::{self, Channel};
use super::messages::{Command, Event, FORMAT};
use super::worker::Worker;
use crate::capture::{Capture, Namespace};
use crate::clock::Time;
use crate::http2::message::Response;
use crate::keys::{Suite, TrafficKey};
use crate::link::report::Status;
use crate::link::{Link, Stage};
use crate::plain::Plain;
use crate::record::{Records, Role, RECORDS_PER_KEY};
use crate::socket::Socket;
use crate::stream::Stream;
use crate::syn::Syn;

/// How long a caller has to say what it wants. Every link waits meanwhile, but only root can call.
const CALLER_TIMEOUT: Duration = Duration::from_secs(1);
const COMMANDS_PER_TURN: usize = 64;

type Outcome = Result<(), Box<dyn Error>>;

impl Worker {
    /// Serve a new connection to the worker's socket: from an agent, from the next relay, or from a clean-up.
    pub(super) fn accept_caller(&mut self) {
        let Some(Ok(caller)) = self.listener.as_ref().map(|listener| net::accept_with(listener, SocketFlags::CLOEXEC))
        else {
            return self.rest_listener();
        };
        let _ = set_socket_timeout(&caller, Timeout::Recv, Some(CALLER_TIMEOUT));
        let mut packet = [0; 256];
        let Ok((length, _)) = channel::receive(&caller, &mut packet, RecvFlags::empty()) else { return };
        self.read_commands(Time::now()); // which notices an agent that has just gone
        match rmp_serde::from_slice(&packet[..length]) {
            Ok(Command::Hello { format }) if self.agent.is_none() => {
                self.agent = Some(Channel::new(Socket::shared(caller)));
                self.welcome(format);
            }
            Ok(Command::Export { format: FORMAT, workers: workers @ 1.., worker }) => {
                self.export(&caller, workers, worker)
            }
            Ok(Command::Abort { even_with_agent }) if even_with_agent || self.agent.is_none() => {
                self.abort_all();
                self.take_turns(Time::now());
            }
            Ok(Command::Abort { .. }) => self.ends_with_agent = true,
            _ => {}
        }
    }

    pub(super) fn read_commands(&mut self, now: Time) {
        let mut packet = std::mem::take(&mut self.packet);
        for _ in 0..COMMANDS_PER_TURN {
            let Some(agent) = &self.agent else { break };
            match channel::receive(&agent.socket, &mut packet, RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN) => break,
                Err(_) => self.lose_agent(),
                Ok((length, descriptors)) => {
                    // The decoder's error is dropped, because its message could quote a key.
                    let command = rmp_serde::from_slice(&packet[..length]).map_err(|_| "a command is malformed".into());
                    if let Err(error) = command.and_then(|command| self.carry_out(command, descriptors, now)) {
                        self.tell(&Event::Failed { reason: error.to_string() });
                    }
                    packet[..length].zeroize();
                }
            }
        }
        self.packet = packet;
    }

    fn welcome(&mut self, format: u32) {
        self.heartbeat = Time::now();
        self.tell(&Event::Welcome { format: FORMAT, workers: self.count });
        if format != FORMAT {
            self.tell(&Event::Failed { reason: format!("the relay speaks format {FORMAT}, and the agent {format}") });
        }
    }

    fn carry_out(&mut self, command: Command, descriptors: Vec<OwnedFd>, now: Time) -> Outcome {
        match command {
            Command::Hello { format } => self.welcome(format),
            Command::Export { .. } | Command::Abort { .. } => return Err("that command must come first".into()),
            Command::Pull { path } => match self.pull(&path) {
                // A relay removes its socket when it exits for lack of links.
                Err(error) if Path::new(&path).exists() => {
                    return Err(format!("{path} gave up no more links: {error}").into())
                }
                _ => {}
            },
            Command::List => self.list(),
            Command::Sync => {
                self.take_turns(now);
                self.report_all(now);
                self.tell(&Event::Synced);
            }
            Command::Heartbeat => self.heartbeat = now,
            Command::Retire => self.ends_with_agent = true,
            Command::Attach { pod, addresses, has_namespace } => {
                if let Err(error) = self.attach(pod, &addresses, has_namespace, descriptors) {
                    self.tell(&Event::NotAttached { pod, reason: error.to_string() });
                }
            }
            Command::Detach { pod } => {
                self.pods.get_mut(&pod).into_iter().for_each(|pod| (pod.capture, pod.routes) = Default::default());
                self.change_links_of(pod, |link| link.grants.clear());
            }
            Command::Leave { pod } => {
                self.change_links_of(pod, |link| link.leave(now));
                self.leave_plains(pod, now);
            }
            Command::Route { pod, dialled, endpoints } => {
                self.pods.entry(pod).or_default().routes.insert(dialled, endpoints);
            }
            Command::ForgetRoutes => self.pods.values_mut().for_each(|pod| pod.routes.clear()),
            Command::Adopt { link, terms, is_server, suite, sending, receiving, unread } => {
                let [wire] = self.sockets_for(link, descriptors)?;
                let suite = Suite::named(suite).ok_or("the cipher suite is not supported")?;
                let key =
                    |secret: &[u8]| TrafficKey::new(suite, secret.to_vec().into()).map_err(|fault| fault.to_string());
                let role = if is_server { Role::Server } else { Role::Client };
                let records = Records::new(role, key(sending)?, key(receiving)?, RECORDS_PER_KEY);
                self.add_link(Link::new(link, terms, wire, Stream::new(records, unread.to_vec()), now));
            }
            Command::Join { link, terms, details } => {
                let sockets = self.sockets_for(link, descriptors)?;
                self.add_plain(Plain::new(link, terms, details, sockets, now), now);
            }
            Command::Open { link, port, syn, microseconds_held, grant } => {
                self.open(link, port, Syn::parse(syn), grant, now - Duration::from_micros(microseconds_held));
            }
            Command::Admit { link, stream, port, grant } => self.admit(link, stream, port, grant, now),
            Command::Refuse { link, stream, status, silent } => {
                self.answered(link, stream)
                    .into_iter()
                    .for_each(|link| link.refuse(stream, Response { status, silent }, now));
            }
            Command::TurnAway { link, stream } => {
                self.answered(link, stream).into_iter().for_each(|link| link.turn_away(stream, now));
            }
            Command::Withdraw { link, port } => drop(self.links.change(link).map(|link| link.grants.remove(&port))),
            Command::Cut { link, port, spare_complete } => {
                let source_ports = self.links.change(link).map(|link| link.cut(port, spare_complete, now));
                self.report(link, now); // so that no connection's cut is logged before its opening
                self.tell(&Event::WasCut { link, port, source_ports: source_ports.unwrap_or_default() });
            }
            Command::Drain { link } => self.links.change(link).into_iter().for_each(|link| link.drain(now)),
            Command::Reset { link, spare_complete } => {
                self.remove_plain(link);
                self.links.change(link).into_iter().for_each(|link| link.abort(spare_complete, now));
            }
        }
        Ok(())
    }

    /// Tell a new agent of every link. It counts their connections from here on.
    fn list(&mut self) {
        self.ends_with_agent &= self.listener.is_none(); // it takes charge of the node, so a successor will look here
        self.agent.iter_mut().for_each(|agent| agent.knows_links = true);
        for id in self.links.ids() {
            self.forget_reported(id);
            let (Some(link), Some(agent)) = (self.links.change(id), &mut self.agent) else { continue };
            link.forget_agent();
            (link.tally.opened, link.tally.closed) = (0, 0);
            let admitted = link.connections().values().filter(|each| !matches!(each.stage, Stage::Asked(_)));
            let mut ports: Vec<_> = admitted.clone().map(|connection| connection.port).collect();
            ports.sort_unstable();
            ports.dedup();
            let connections = admitted.count() as u32;
            agent.queue(&Event::Listed { link: id, terms: &link.terms, connections, ports, is_plain: false }, None);
        }
        self.list_plains();
    }

    /// The descriptors are the pod's network namespace if it is not the relay's own, its queue of SYNs, the socket for
    /// the SYNs that go to the agent, and a listener for each IP version.
    fn attach(
        &mut self,
        pod: u64,
        addresses: &[(IpAddr, u32, u32)],
        has_namespace: bool,
        all: Vec<OwnedFd>,
    ) -> Outcome {
        let mut descriptors = all.into_iter();
        let namespace = Namespace { inode: pod, descriptor: has_namespace.then(|| descriptors.next()).flatten() };
        let (Some(syns), Some(to_agent), 1..) = (descriptors.next(), descriptors.next(), descriptors.len()) else {
            return Err("the relay has no descriptor left".into());
        };
        self.pods.entry(pod).or_default().capture = None;
        let capture = Capture::new(namespace, addresses, syns, to_agent, descriptors.collect())?;
        self.pods.entry(pod).or_default().attach(capture);
        self.change_links_of(pod, Link::forget_agent);
        Ok(self.listen_to_pod(pod)?)
    }

    /// The agent has counted this connection, so one that does not begin is reported as closed.
    fn open(&mut self, id: u32, port: u16, syn: Option<Syn>, grant: u32, held_since: Time) {
        self.links.await_outcome(id);
        let Some(link) = self.links.change(id) else { return };
        set_grant(link, port, grant);
        let pod = self.pods.entry(link.terms.pod).or_default();
        if !syn.is_some_and(|syn| pod.open(syn, id, port, &mut self.links, held_since)) {
            self.links.change(id).into_iter().for_each(|link| link.tally.closed += 1);
        }
    }

    fn admit(&mut self, id: u32, stream: u32, port: u16, grant: u32, now: Time) {
        self.answered(id, stream);
        self.links.await_outcome(id);
        let Some(link) = self.links.change(id) else { return };
        set_grant(link, port, grant);
        if !self.pods.entry(link.terms.pod).or_default().admit(link, stream, port, now) {
            link.tally.closed += 1;
        }
    }

    /// Note that the agent has answered a question. Returns the link if that request is still waiting.
    fn answered(&mut self, id: u32, stream: u32) -> Option<&mut Link> {
        let link = self.links.change(id)?;
        link.questions = link.questions.saturating_sub(1);
        link.asked(stream).is_some().then_some(link)
    }

    /// The sockets of a new link. If they have not all come, the agent is told that it has ended.
    fn sockets_for<const N: usize>(&mut self, link: u32, all: Vec<OwnedFd>) -> Result<[OwnedFd; N], &'static str> {
        if !self.is_free(link) {
            return Err("a link's ID is not free");
        }
        all.try_into().map_err(|_| {
            let status = &Status { ended: true, ..Status::default() };
            self.tell(&Event::Report { link, tally: Default::default(), status });
            "the relay has no descriptor left"
        })
    }

    fn change_links_of(&mut self, pod: u64, mut change: impl FnMut(&mut Link)) {
        for id in self.pods.get(&pod).map(|pod| pod.link_ids()).unwrap_or_default() {
            self.links.change(id).map(&mut change);
        }
    }
}

/// A grant of zero is none.
fn set_grant(link: &mut Link, port: u16, most: u32) {
    if most == 0 || link.is_draining() {
        link.grants.remove(&port);
    } else {
        link.grants.insert(port, most);
    }
}
