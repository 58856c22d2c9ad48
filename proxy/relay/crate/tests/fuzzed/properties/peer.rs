//! The other end of a tunnel. It has the keys, so what it says gets past the cipher.

use relay::keys::{Suite, TrafficKey, TAG};
use relay::record::{Records, Role, RECORDS_PER_KEY};

pub const ALERT: u8 = 21;
pub const HANDSHAKE: u8 = 22;
pub const DATA: u8 = 23;

pub struct Peer {
    pub key: TrafficKey,
    /// For opening what the subject sends.
    pub records: Records,
}

impl Peer {
    /// A peer, and the records of the subject that it talks to.
    pub fn facing(role: Role, records_per_key: u64) -> (Self, Records) {
        let key = |fill| TrafficKey::new(Suite::Aes128Gcm, vec![fill; 32].into()).unwrap();
        let records = Records::new(Role::Server, key(3), key(2), RECORDS_PER_KEY);
        (Self { key: key(1), records }, Records::new(role, key(2), key(1), records_per_key))
    }

    /// A record with any content, type and padding.
    pub fn seal(&mut self, inner: &[u8]) -> Vec<u8> {
        let [high, low] = ((inner.len() + TAG) as u16).to_be_bytes();
        let (header, mut text, mut tag) = ([DATA, 3, 3, high, low], inner.to_vec(), [0; TAG]);
        self.key.seal(&header, &mut text, &mut tag).unwrap();
        [&header[..], &text, &tag].concat()
    }
}
