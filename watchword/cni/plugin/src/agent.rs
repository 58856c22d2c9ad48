//! The client of the agent's socket: one line of JSON out, one line back.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::failure::{Code, Failure};
use crate::link::Link;
use crate::pod::Pod;

/// Long enough to ride out a restart of the agent. After that the runtime's own retries take over.
const ABSENCE: Duration = Duration::from_secs(10);
/// The agent itself waits up to 30 s for the pod's object.
const REPLY: Duration = Duration::from_secs(60);
/// For calls that must not hold the runtime up.
const BRIEF: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(100);
const LONGEST_REPLY: u64 = 1 << 20;

#[derive(Serialize)]
#[serde(tag = "command", rename_all = "lowercase")]
pub enum Request {
    Add {
        sandbox: String,
        #[serde(flatten)]
        pod: Pod,
        netns: String,
        #[serde(flatten)]
        link: Link,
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

/// Succeeds only if the agent says so. The request is sent again if the agent goes away before it answers.
pub fn ask(socket: &Path, request: &Request) -> Result<(), Failure> {
    let start = Instant::now();
    loop {
        match exchange(socket, request, REPLY) {
            Ok(line) => return judge(&line),
            Err(_) if start.elapsed() < ABSENCE => thread::sleep(PAUSE),
            Err(error) => return Err(Code::TryAgainLater.because(absence(socket, &error))),
        }
    }
}

/// Tries once, briefly, and does not mind the outcome.
pub fn tell(socket: &Path, request: &Request) {
    let _ = exchange(socket, request, BRIEF);
}

/// Only connects. A runtime marks the whole node not ready if this fails, and a busy agent is no reason for that.
pub fn probe(socket: &Path) -> Result<(), Failure> {
    let path = socket.to_owned();
    within(BRIEF, move || UnixStream::connect(path).map(drop))
        .map_err(|error| Code::NotAvailable.because(absence(socket, &error)))
}

fn absence(socket: &Path, error: &io::Error) -> String {
    format!(
        "the Watchword agent does not answer at {}: {error}. No pod starts on this node until it does",
        socket.display()
    )
}

fn exchange(socket: &Path, request: &Request, limit: Duration) -> io::Result<Vec<u8>> {
    let path = socket.to_owned();
    let mut question = serde_json::to_vec(request)?;
    question.push(b'\n');
    within(limit, move || {
        let mut stream = UnixStream::connect(path)?;
        stream.write_all(&question)?;
        let mut line = Vec::new();
        BufReader::new(stream.take(LONGEST_REPLY)).read_until(b'\n', &mut line)?;
        if !line.ends_with(b"\n") {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "its reply is missing or cut short"));
        }
        Ok(line)
    })
}

/// A socket's own timeouts do not cover `connect`, which blocks while the backlog is full. A thread that is left
/// waiting ends with the process.
fn within<T: Send + 'static>(limit: Duration, work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || sender.send(work()).is_ok())?;
    receiver
        .recv_timeout(limit)
        .map_err(|_| io::Error::new(io::ErrorKind::TimedOut, format!("no reply in {} s", limit.as_secs())))?
}

fn judge(line: &[u8]) -> Result<(), Failure> {
    // Serde would take an array for a struct too, and `[null]` for consent.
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
    fn only_an_object_with_no_error_is_consent() {
        assert!(judge(b"{}\n").is_ok());
        assert!(judge(b"{\"error\": null, \"captured\": []}\n").is_ok());
        assert_eq!(judge(b"{\"error\": \"\"}\n").unwrap_err().code, Code::Refused);
        for line in ["\n", "null\n", "[null]\n", "{\"error\": 1}\n"] {
            assert_eq!(judge(line.as_bytes()).unwrap_err().code, Code::Undecodable);
        }
    }

    #[test]
    fn work_that_hangs_is_given_up() {
        let (_keep, never) = mpsc::channel::<()>();
        let outcome = within(Duration::from_millis(1), move || Ok(never.recv()));
        assert_eq!(outcome.unwrap_err().kind(), io::ErrorKind::TimedOut);
    }
}
