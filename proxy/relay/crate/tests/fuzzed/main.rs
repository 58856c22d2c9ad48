//! The fuzz targets on seeded random input, which needs no fuzzer. `make fuzz` runs them under libFuzzer.

#[path = "../links/mod.rs"]
mod links;
mod properties;

use std::collections::BTreeSet;

/// Run `check` on `count` inputs. Each outcome in `ends` must be reached, which shows that the inputs go deep enough.
///
/// `WATCHWORD_FUZZ_FACTOR` multiplies the count, for a longer run where there is no fuzzer.
fn run(check: fn(&[u8]) -> &'static str, count: u64, ends: &[&str]) {
    let factor = std::env::var("WATCHWORD_FUZZ_FACTOR").map_or(1, |factor| factor.parse().unwrap());
    let reached: BTreeSet<_> = (1..=count * factor)
        .map(|seed| std::panic::catch_unwind(|| check(&input(seed))).unwrap_or_else(|_| panic!("with seed {seed}")))
        .collect();
    assert_eq!(reached, ends.iter().copied().collect());
}

/// Small numbers are favoured, since kinds and lengths are made of them.
fn input(seed: u64) -> Vec<u8> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut next = || {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        (state >> 32) as u8
    };
    (0..next()).map(|_| next() & [0, 3, 7, 255, 255][usize::from(next()) % 5]).collect()
}

#[test]
fn frames() {
    run(properties::frames::check, 50_000, &["frame", "incomplete", "malformed"]);
}

#[test]
fn records() {
    run(properties::records::check, 5_000, &["open", "closed", "alert", "bad record"]);
}

#[test]
fn tunnel() {
    run(properties::tunnel::check, 2_000, &["carried", "carried nothing"]);
}

#[test]
fn import() {
    run(properties::import::check, 3_000, &["imported", "refused"]);
}

#[test]
fn hpack() {
    run(properties::hpack::check, 10_000, &["decoded", "refused"]);
}

#[test]
fn session() {
    run(properties::session::check, 10_000, &["open", "broken"]);
}

#[test]
fn link() {
    run(properties::link::check, 1_000, &["ended a stream", "ended none", "failed"]);
}
