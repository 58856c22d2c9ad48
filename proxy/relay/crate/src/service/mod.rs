//! The program `watchword-relay`, which carries a node's links in a process of its own, so that they outlive the agent.
//!
//! It has a few *workers*. Each is a thread with its own Unix socket, its own pods and their links, and shares nothing
//! with the others. The agent that is connected to a worker does the handshakes, and decides. The worker opens a
//! connection by itself only under a *grant* from that agent.
//!
//! - `messages` are what an agent and a worker say to each other, and `channel` carries them.
//! - `worker` is the event loop over its `links`. `commands` carries out what the agent says, and `reports` answers.
//! - `pod` takes a connection from its SYN or its request to its socket. That is where grants are used.
//! - `plains` runs the connections that have no tunnel.
//! - `polling` says when the loop does not sleep, and `turns` how many connections a pod may start at once.
//! - `transfer` moves links from one relay to the next.

mod channel;
mod commands;
mod links;
mod messages;
mod plains;
mod pod;
mod polling;
mod reports;
mod transfer;
mod turns;
pub mod worker;
