//! The messages on a worker's socket, in MessagePack. proxy/links/messages.py has the same, and describes each.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use serde_bytes::Bytes;

use crate::http2::message::Request;
use crate::link::report::{Status, Tally};
use crate::link::Terms;
use crate::plain::Details;

/// The version of these messages, and of a link's serialised state. `Export` and `Abort` must never change, since they
/// pass between versions.
pub const FORMAT: u32 = 1;

#[derive(Deserialize, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Command<'a> {
    // The first message of a connection is one of these three.
    Hello {
        format: u32,
    },
    Export {
        format: u32,
        workers: u64,
        worker: u64,
    },
    Abort {
        even_with_agent: bool,
    },

    Pull {
        path: String,
    },
    List,
    Sync,
    Heartbeat,
    Retire,
    Attach {
        pod: u64,
        addresses: Vec<(IpAddr, u32, u32)>,
        has_namespace: bool,
    },
    Detach {
        pod: u64,
    },
    Leave {
        pod: u64,
    },
    Route {
        pod: u64,
        dialled: SocketAddr,
        endpoints: Vec<SocketAddr>,
    },
    ForgetRoutes,
    Adopt {
        link: u32,
        terms: Terms,
        is_server: bool,
        suite: &'a str,
        sending: &'a Bytes,
        receiving: &'a Bytes,
        unread: &'a Bytes,
    },
    Join {
        link: u32,
        terms: Terms,
        details: Details,
    },
    Open {
        link: u32,
        port: u16,
        syn: &'a Bytes,
        microseconds_held: u64,
        grant: u32,
    },
    Admit {
        link: u32,
        stream: u32,
        port: u16,
        grant: u32,
    },
    Refuse {
        link: u32,
        stream: u32,
        status: u16,
        silent: bool,
    },
    TurnAway {
        link: u32,
        stream: u32,
    },
    Withdraw {
        link: u32,
        port: u16,
    },
    Cut {
        link: u32,
        port: u16,
        spare_complete: bool,
    },
    Drain {
        link: u32,
    },
    Reset {
        link: u32,
        spare_complete: bool,
    },
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Event<'a> {
    Welcome { format: u32, workers: u64 },
    Synced,
    Failed { reason: String },
    NotAttached { pod: u64, reason: String },
    Listed { link: u32, terms: &'a Terms, connections: u32, ports: Vec<u16>, is_plain: bool },
    Report { link: u32, tally: Tally, status: &'a Status },
    Asked { link: u32, stream: u32, request: &'a Request },
    WasCut { link: u32, port: u16, source_ports: Vec<u16> },
    Accepted { pod: u64 },
}
