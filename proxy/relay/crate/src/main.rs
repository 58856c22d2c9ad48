//! `watchword-relay`. The module `service` says what it does, and docs/architecture.md how it is deployed.

use std::error::Error;
use std::fs::{self, DirBuilder};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use relay::service::worker::Worker;
use rustix::fs::Mode;
use rustix::process::{self, DumpableBehavior, Resource, Rlimit};
use signal_hook::consts::{SIGINT, SIGTERM};
use socket2::{Domain, SockAddr, Socket, Type};

const USAGE: &str = "usage: watchword-relay PATH [WORKERS]        listen at PATH.0, PATH.1 and so on
       watchword-relay --exit-when-idle PATH  the same, until there is no agent and no link
       watchword-relay -                      serve the agent on standard input, and exit with it";

/// A worker's socket ends in one digit.
const MAX_WORKERS: usize = 10;
const MAX_DEFAULT_WORKERS: usize = 4;
const EXPECTED_DESCRIPTORS: u64 = 1 << 16;
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How long the agent that has started a relay with `--exit-when-idle` has to connect to it.
const FIRST_AGENT_TIMEOUT: Duration = Duration::from_secs(5);

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let result = match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["-"] => serve(None, Some(1), true),
        ["--exit-when-idle", path] => serve(Some(Path::new(path)), None, true),
        [path] if !path.starts_with('-') => serve(Some(Path::new(path)), None, false),
        [path, workers] if matches!(workers.parse(), Ok(1..=MAX_WORKERS)) => {
            serve(Some(Path::new(path)), workers.parse().ok(), false)
        }
        _ => Err(USAGE.into()),
    };
    result.map_or_else(|error| fail(&error), |()| ExitCode::SUCCESS)
}

/// Run the workers. After SIGTERM, or from the start with `exit_when_idle`, return once none has an agent or a link.
///
/// So when its pod is deleted, a relay goes on until the next one has taken its links, or until it is killed.
fn serve(path: Option<&Path>, workers: Option<usize>, exit_when_idle: bool) -> Result<(), Box<dyn Error>> {
    prepare_process()?;
    let is_told_to_stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGTERM, SIGINT] {
        signal_hook::flag::register(signal, is_told_to_stop.clone())?;
    }
    // Use at most half the processors, since the applications need the rest to handle the same bytes.
    let processors = rustix::thread::sched_getaffinity(None)?.count() as usize;
    let count = workers.unwrap_or((processors / 2).clamp(1, MAX_DEFAULT_WORKERS));
    let idle_flags: Vec<Arc<AtomicBool>> = (0..count).map(|_| Arc::default()).collect();
    let mut paths = Vec::new();
    // The first worker's socket appears last, since an agent takes it to mean that all are there.
    for (index, is_idle) in idle_flags.iter().cloned().enumerate().rev() {
        let own_path = path.map(|path| PathBuf::from(format!("{}.{index}", path.display())));
        let socket = own_path.as_deref().map_or_else(|| io::stdin().as_fd().try_clone_to_owned(), listen)?;
        let is_listener = own_path.is_some();
        paths.extend(own_path);
        thread::Builder::new().name("relay".into()).spawn(move || {
            let worker = match is_listener {
                true => Worker::listening(index as u64, count as u64, socket, is_idle),
                false => Worker::connected(socket, is_idle),
            };
            // Without their worker, connections would hang for ever. Exiting resets them.
            let ran = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| worker?.run()));
            fail(&format!("a worker has failed: {:?}", ran.ok()));
            std::process::exit(1);
        })?;
    }

    let (started, mut has_had_agent) = (Instant::now(), path.is_none());
    loop {
        thread::sleep(POLL_INTERVAL);
        let is_idle = idle_flags.iter().all(|flag| flag.load(Ordering::Relaxed));
        has_had_agent |= !is_idle || started.elapsed() > FIRST_AGENT_TIMEOUT;
        if is_idle && (is_told_to_stop.load(Ordering::Relaxed) || (exit_when_idle && has_had_agent)) {
            paths.iter().for_each(|path| drop(fs::remove_file(path)));
            return Ok(());
        }
    }
}

fn prepare_process() -> io::Result<()> {
    // A core dump would put the links' keys on a disk.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    process::umask(Mode::RWXG | Mode::RWXO);
    let limit = process::getrlimit(Resource::Nofile).maximum;
    process::setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit })?;
    // Each time that a process with threads outgrows its table of descriptors, the kernel stalls it for some 20 ms.
    let highest = limit.unwrap_or(u64::MAX).min(EXPECTED_DESCRIPTORS) - 1;
    let _ = rustix::io::fcntl_dupfd_cloexec(io::stderr(), highest as i32);
    Ok(())
}

/// The socket gets its name only once it listens, since agents remove any that refuses them.
fn listen(path: &Path) -> io::Result<OwnedFd> {
    DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
    let (listener, temporary) =
        (Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)?, path.with_extension("new"));
    let _ = fs::remove_file(&temporary);
    listener.bind(&SockAddr::unix(&temporary)?)?;
    listener.listen(64)?;
    fs::rename(temporary, path)?;
    Ok(listener.into())
}

fn fail(error: &dyn std::fmt::Display) -> ExitCode {
    eprintln!("watchword-relay: {error}");
    ExitCode::FAILURE
}
