//! Sends and receives frames inside TLS records, with many records to a system call.
//!
//! The work is done in buffers that belong to the thread. A stream keeps only what the kernel would not take, or what
//! has arrived in part, so an idle one has no buffer at all.

use std::io::{IoSlice, IoSliceMut};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::fault::Fault;
use crate::frame::{self, Body, Frame};
use crate::http2;
use crate::record::{self, Opened, Records, Role};
use crate::socket::Socket;

pub const RECORDS_PER_CALL: usize = 32;
pub const BYTES_PER_CALL: usize = RECORDS_PER_CALL * record::FULL;
/// Extra room in a buffer, for the control frames and KeyUpdates that can accompany one read's data.
const HEADROOM: usize = 1024;

/// Where the data starts in a record. Each DATA frame is sent in a record of its own, so that the application's bytes
/// can be read straight into place and encrypted there.
const DATA_OFFSET: usize = record::HEADER + frame::HEADER;
const FULL_DATA: usize = record::FULL_CONTENT - frame::HEADER;

/// The records that one turn has sealed.
pub struct Batch {
    bytes: Box<[u8]>,
    length: usize,
}

/// One thread's buffers, which all its tunnels share. Nothing in them outlasts a turn.
pub struct Scratch {
    pub batch: Batch,
    pub ciphertext: Box<[u8]>,
    pub plaintext: Box<[u8]>,
}

impl Default for Scratch {
    fn default() -> Self {
        let buffer = |length| vec![0; length].into_boxed_slice();
        Self {
            batch: Batch { bytes: buffer(BYTES_PER_CALL + HEADROOM), length: 0 },
            ciphertext: buffer(BYTES_PER_CALL),
            plaintext: buffer(BYTES_PER_CALL + http2::frame::HEADER + http2::frame::MAX_PAYLOAD),
        }
    }
}

impl Batch {
    pub fn clear(&mut self) {
        self.length = 0;
    }

    fn room(&mut self) -> &mut [u8] {
        &mut self.bytes[self.length..]
    }
}

/// A tunnel's TLS state and buffered ciphertext. The names of the fields are part of the hand-over's format.
#[derive(Serialize, Deserialize)]
pub struct Stream {
    records: Records,
    /// Sealed records that the kernel has not yet taken.
    #[serde(with = "serde_bytes")]
    unsent: Vec<u8>,
    /// Ciphertext that has been received but not decrypted, usually the start of a record.
    #[serde(with = "serde_bytes")]
    unopened: Vec<u8>,
}

impl Stream {
    /// `unopened` is the ciphertext that the owner read past the end of the handshake.
    pub fn new(records: Records, unopened: Vec<u8>) -> Self {
        Self { records, unsent: Vec::new(), unopened }
    }

    pub fn role(&self) -> Role {
        self.records.role()
    }

    /// Whether sealed records are waiting for room in the socket.
    pub fn is_backed_up(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// How many bytes of them.
    pub fn unsent(&self) -> usize {
        self.unsent.len()
    }

    pub fn is_mid_record(&self) -> bool {
        !self.unopened.is_empty()
    }

    /// Whether `unopened` leaves room in the thread's buffer for a read. Only a damaged import can make this false.
    pub(crate) fn fits_buffers(&self) -> bool {
        self.unopened.len() < BYTES_PER_CALL
    }

    pub fn queue(&mut self, batch: &mut Batch, frame: Frame) -> Result<(), Fault> {
        batch.length += self.records.update_key(batch.room())?;
        self.seal(batch, frame, 0)
    }

    /// Read once from `source`, and seal what was read as DATA frames.
    ///
    /// The inner result is that of the read, whose failure ends only the connection. The outer error ends the tunnel.
    pub(crate) fn queue_data(
        &mut self,
        batch: &mut Batch,
        connection: u32,
        source: &Socket,
    ) -> Result<Result<Option<usize>, Errno>, Fault> {
        batch.length += self.records.update_key(batch.room())?;
        let mut slots = batch.room().chunks_exact_mut(record::FULL);
        let mut places: [_; RECORDS_PER_CALL] = std::array::from_fn(|_| {
            IoSliceMut::new(&mut slots.next().expect("a turn reads once")[DATA_OFFSET..][..FULL_DATA])
        });
        let read = source.receive_scattered(&mut places);
        let mut left = read.ok().flatten().unwrap_or(0);
        while left > 0 {
            let length = left.min(FULL_DATA);
            self.seal(batch, Frame { body: Body::Data { length: length as u16 }, connection }, length)?;
            left -= length;
        }
        Ok(read)
    }

    /// Seal bytes that are framed already, in as many records as they need.
    pub(crate) fn queue_plaintext(&mut self, batch: &mut Batch, plaintext: &[u8], wire: &Socket) -> Result<(), Fault> {
        for content in plaintext.chunks(record::FULL_CONTENT) {
            self.make_room(batch, wire)?;
            let record = &mut batch.room()[..record::HEADER + content.len() + record::TRAILER];
            record[record::HEADER..][..content.len()].copy_from_slice(content);
            self.records.seal(record)?;
            batch.length += record.len();
        }
        Ok(())
    }

    /// Read up to `limit` bytes from `source` with one call, and seal them as frames that each have a record. `header`
    /// gives the header of a frame with so much data. The results are those of `queue_data`.
    pub(crate) fn queue_read<const N: usize>(
        &mut self,
        batch: &mut Batch,
        source: &Socket,
        limit: usize,
        header: impl Fn(usize) -> [u8; N],
        wire: &Socket,
    ) -> Result<Result<Option<usize>, Errno>, Fault> {
        self.make_room(batch, wire)?;
        let (offset, full_data) = (record::HEADER + N, record::FULL_CONTENT - N);
        let read = if limit <= full_data {
            source.receive(&mut batch.room()[offset..][..limit])
        } else {
            let slots = batch.bytes[batch.length..BYTES_PER_CALL + HEADROOM / 2].chunks_exact_mut(record::FULL);
            let lengths = (0..limit).step_by(full_data).map(|start| full_data.min(limit - start));
            let places = slots.zip(lengths).map(|(slot, length)| IoSliceMut::new(&mut slot[offset..][..length]));
            source.receive_scattered(&mut places.collect::<Vec<_>>())
        };
        let mut left = read.ok().flatten().unwrap_or(0);
        while left > 0 {
            let length = left.min(full_data);
            let record = &mut batch.room()[..offset + length + record::TRAILER];
            record[record::HEADER..offset].copy_from_slice(&header(length));
            self.records.seal(record)?;
            batch.length += record.len();
            left -= length;
        }
        Ok(read)
    }

    /// Make sure that the batch has room for a full record, and that the key is fit to seal it.
    fn make_room(&mut self, batch: &mut Batch, wire: &Socket) -> Result<(), Fault> {
        if batch.length + record::FULL > BYTES_PER_CALL {
            self.send(batch, wire)?;
        }
        batch.length += self.records.update_key(batch.room())?;
        Ok(())
    }

    /// Send the turn's records, or keep them behind those that are already waiting.
    pub(crate) fn send(&mut self, batch: &mut Batch, wire: &Socket) -> Result<(), Fault> {
        batch.length += self.records.request_update(batch.room())?;
        let bytes = &batch.bytes[..std::mem::take(&mut batch.length)];
        let sent = if bytes.is_empty() || self.is_backed_up() { 0 } else { wire.send(&[IoSlice::new(bytes)])? };
        self.unsent.extend_from_slice(&bytes[sent..]);
        Ok(())
    }

    pub(crate) fn send_backlog(&mut self, wire: &Socket) -> Result<(), Fault> {
        if self.is_backed_up() {
            let sent = wire.send(&[IoSlice::new(&self.unsent)])?;
            discard_front(&mut self.unsent, sent);
        }
        Ok(())
    }

    /// Read once, and decrypt. Returns the plaintext's length, and any fault. The plaintext came before the fault, and
    /// is valid either way.
    pub(crate) fn receive(
        &mut self,
        wire: &Socket,
        ciphertext: &mut [u8],
        plaintext: &mut [u8],
    ) -> (usize, Result<(), Fault>) {
        let kept = self.unopened.len();
        ciphertext[..kept].copy_from_slice(&self.unopened);
        let (count, read) = match wire.receive(&mut ciphertext[kept..]) {
            Ok(Some(0)) => (0, Err(Fault::Closed)),
            Ok(count) => (count.unwrap_or(0), Ok(())),
            Err(error) => (0, Err(error.into())),
        };
        let (ciphertext, mut opened) = (&ciphertext[..kept + count], Opened::default());
        let result = self.records.open(ciphertext, plaintext, &mut opened).and(read);
        self.unopened = ciphertext[opened.ciphertext..].to_vec();
        (opened.plaintext, result)
    }

    /// Seal one frame as the batch's next record. For a DATA frame, `data` bytes of payload must be in place already.
    fn seal(&mut self, batch: &mut Batch, frame: Frame, data: usize) -> Result<(), Fault> {
        let room = batch.room();
        let length = record::HEADER + frame.encode(&mut room[record::HEADER..]) + data + record::TRAILER;
        self.records.seal(&mut room[..length])?;
        batch.length += length;
        Ok(())
    }
}

/// Remove the first `count` bytes. A buffer that becomes empty is freed, so that idle tunnels hold no memory.
pub fn discard_front(buffer: &mut Vec<u8>, count: usize) {
    if count == buffer.len() {
        *buffer = Vec::new();
    } else {
        buffer.drain(..count);
    }
}
