//! The network configuration, which the runtime writes to standard input.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::failure::{Code, Failure};

/// Oldest first. Chaining began with 0.3.0.
pub const VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];
pub const NEWEST: &str = VERSIONS[VERSIONS.len() - 1];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Config {
    pub cni_version: Option<String>,
    socket: Option<PathBuf>,
    /// Kept as text, so that what this plugin does not understand goes back to the runtime all the same.
    prev_result: Option<Box<RawValue>>,
}

impl Config {
    pub fn parse(text: &[u8]) -> Result<Self, Failure> {
        serde_json::from_slice(text)
            .map_err(|error| Code::Undecodable.because(format!("the network configuration is malformed: {error}")))
    }

    /// Fails unless the configuration's version is `oldest` or a later one that is known.
    pub fn require(&self, oldest: &str) -> Result<(), Failure> {
        let given = self.cni_version.as_deref().unwrap_or_default();
        if VERSIONS.iter().skip_while(|&&each| each != oldest).any(|&each| each == given) {
            return Ok(());
        }
        Err(Code::IncompatibleVersion
            .because(format!("this command needs a cniVersion from {oldest} to {NEWEST}, not {given:?}")))
    }

    pub fn socket(&self) -> Result<&Path, Failure> {
        self.socket
            .as_deref()
            .filter(|path| path.is_absolute())
            .ok_or_else(|| Code::InvalidConfig.because("\"socket\" must be the absolute path of the agent's socket"))
    }

    pub fn previous_result(&self) -> Result<&str, Failure> {
        self.prev_result.as_deref().map(RawValue::get).ok_or_else(|| {
            Code::InvalidConfig.because("there is no prevResult: watchword-cni must follow the network's own plugin")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_needs_the_version_that_brought_it() {
        let config = Config::parse(br#"{"cniVersion": "0.4.0"}"#).unwrap();
        assert!(config.require("0.3.0").is_ok());
        assert!(config.require("0.4.0").is_ok());
        assert_eq!(config.require("1.1.0").unwrap_err().code, Code::IncompatibleVersion);
    }

    #[test]
    fn the_previous_result_is_kept_to_the_letter() {
        let config = Config::parse(br#"{"prevResult": {"z": 1.0,  "a": []}}"#).unwrap();
        assert_eq!(config.previous_result().unwrap(), r#"{"z": 1.0,  "a": []}"#);
    }
}
