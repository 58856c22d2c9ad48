//! The client of the agent's socket: one line of JSON out, one line back.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::failure::{Code, Failure};
use crate::link::PodLink;
use crate::pod::Pod;

/// How long to keep trying an agent that does not answer. It covers a restart of the agent. After that the call
/// fails, and the runtime's own retries take over.
const RETRY_TIMEOUT: Duration = Duration::from_secs(10);
/// How long to wait for a reply. It must exceed the 30 s for which the agent waits for the pod's object.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
/// The timeout for DEL. It covers the 10 s for which the agent may wait while the pod's last bytes reach its peers.
const SHORT_TIMEOUT: Duration = Duration::from_secs(12);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
const MAX_REPLY_BYTES: u64 = 1 << 20;

/// A request to the agent. docs/protocol.md describes each.
#[derive(Serialize)]
#[serde(tag = "command", rename_all = "lowercase")]
pub enum Request {
    Add {
        sandbox: String,
        #[serde(flatten)]
        pod: Pod,
        netns: String,
        /// The agent finds the namespace by this if it cannot see that path. It is 0 if it is not known.
        #[serde(rename = "netnsInode")]
        netns_inode: u64,
        #[serde(flatten)]
        link: PodLink,
    },
    Delete {
        sandbox: String,
    },
    Check(Pod),
}

#[derive(Deserialize)]
struct Reply {
    error: Option<String>,
}

/// Send a request, and succeed only if the agent replies with no error. The request is sent again if the agent goes
/// away before it answers.
pub fn call(socket: &Path, request: &Request) -> Result<(), Failure> {
    let start = Instant::now();
    loop {
        match exchange(socket, request, REPLY_TIMEOUT) {
            Ok(line) => return parse_reply(&line),
            Err(_) if start.elapsed() < RETRY_TIMEOUT => thread::sleep(RETRY_INTERVAL),
            Err(error) => return Err(Code::TryAgainLater.because(no_answer_message(socket, &error))),
        }
    }
}

/// Send a request once, with a short timeout, and ignore the outcome.
pub fn notify(socket: &Path, request: &Request) {
    let _ = exchange(socket, request, SHORT_TIMEOUT);
}

fn no_answer_message(socket: &Path, error: &io::Error) -> String {
    format!(
        "the Watchword agent does not answer at {}: {error}. No pod starts on this node until it does",
        socket.display()
    )
}

fn exchange(socket: &Path, request: &Request, timeout: Duration) -> io::Result<Vec<u8>> {
    let path = socket.to_owned();
    let mut message = serde_json::to_vec(request)?;
    message.push(b'\n');
    with_timeout(timeout, move || {
        let mut stream = UnixStream::connect(path)?;
        stream.write_all(&message)?;
        let mut line = Vec::new();
        BufReader::new(stream.take(MAX_REPLY_BYTES)).read_until(b'\n', &mut line)?;
        if !line.ends_with(b"\n") {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "its reply is missing or cut short"));
        }
        Ok(line)
    })
}

/// Run `work` on a thread, and give up on it after `timeout`. A socket's own timeouts would not cover `connect`, which
/// blocks while the listener's backlog is full. A thread that is left waiting ends with the process.
fn with_timeout<T: Send + 'static>(
    timeout: Duration,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || sender.send(work()).is_ok())?;
    receiver
        .recv_timeout(timeout)
        .map_err(|_| io::Error::new(io::ErrorKind::TimedOut, format!("no reply in {} s", timeout.as_secs())))?
}

fn parse_reply(line: &[u8]) -> Result<(), Failure> {
    // Insist on an object. Serde also reads an array as a struct, so `[null]` would count as success.
    match serde_json::from_slice(line).ok().filter(|_| line.starts_with(b"{")) {
        Some(Reply { error: None }) => Ok(()),
        Some(Reply { error: Some(reason) }) => {
            Err(Code::Refused.because(format!("the Watchword agent says: {reason}")))
        }
        None => Err(Code::Undecodable.because("the Watchword agent's reply is malformed")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_object_with_no_error_is_success() {
        assert!(parse_reply(b"{}\n").is_ok());
        assert!(parse_reply(b"{\"error\": null, \"captured\": []}\n").is_ok());
        assert_eq!(parse_reply(b"{\"error\": \"\"}\n").unwrap_err().code, Code::Refused);
        for line in ["\n", "null\n", "[null]\n", "{\"error\": 1}\n"] {
            assert_eq!(parse_reply(line.as_bytes()).unwrap_err().code, Code::Undecodable);
        }
    }

    #[test]
    fn work_that_hangs_is_given_up() {
        let (_keep, never) = mpsc::channel::<()>();
        let outcome = with_timeout(Duration::from_millis(1), move || Ok(never.recv()));
        assert_eq!(outcome.unwrap_err().kind(), io::ErrorKind::TimedOut);
    }
}
