//! What must hold for any input. Each `check` panics if it does not, and otherwise says how the input ended.

mod choices;
pub mod frames;
pub mod import;
mod peer;
pub mod records;
mod rig;
pub mod tunnel;
