//! HTTP/2 links and their parts. These run in the program `fuzzed`, so that its rigs are compiled only once.

mod hpack;
mod limits;
mod pair;
mod session;
mod syn;

/// Bytes from hexadecimal, in which spaces are ignored.
fn hex(text: &str) -> Vec<u8> {
    let digits: Vec<_> = text.chars().filter_map(|digit| digit.to_digit(16)).collect();
    digits.chunks(2).map(|pair| (pair[0] << 4 | pair[1]) as u8).collect()
}
