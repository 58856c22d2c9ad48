//! What must hold for any input. Each `check` panics if it does not, and otherwise says how the input ended.

mod choices;
pub mod driver;
pub mod frames;
pub mod hpack;
pub mod import;
pub mod link;
mod peer;
pub mod records;
mod rig;
pub mod script;
pub mod session;
pub mod tunnel;
