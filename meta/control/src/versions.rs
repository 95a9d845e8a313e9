//! The format version that a cluster has agreed on, which lets nodes of different releases work together.
//!
//! One number covers what nodes send each other and what they store. A build handles a range of them. The agreed
//! version lies in every member's range, and only rises; a build may use a newer format only once it is agreed.

use std::fmt;

use serde::{Deserialize, Serialize};
use weirline_record::NodeId;

use crate::{FORMAT_VERSION, Outcome, Refusal, State};

/// The format versions that a build can read and write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Versions {
    pub oldest: u8,
    pub newest: u8,
}

impl Versions {
    pub const THIS_BUILD: Versions = Versions { oldest: FORMAT_VERSION, newest: FORMAT_VERSION };

    pub fn overlaps(self, other: Versions) -> bool {
        self.oldest.max(other.oldest) <= self.newest.min(other.newest)
    }
}

impl Default for Versions {
    fn default() -> Versions {
        Versions::THIS_BUILD
    }
}

impl fmt::Display for Versions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Versions { oldest, newest } = self;
        if oldest == newest { write!(f, "version {oldest}") } else { write!(f, "versions {oldest} to {newest}") }
    }
}

pub(crate) fn agree(state: &mut State, version: u8) -> Result<Outcome, Refusal> {
    let still_right = state.version_to_agree() == Some(version);
    state.cluster.as_mut().filter(|_| still_right).ok_or(Refusal::Outdated)?.format_version = version;
    Ok(Outcome::Done)
}

pub(crate) fn check(state: &State, node: NodeId, handled: Versions) -> Result<(), Refusal> {
    match state.cluster.as_ref().map(|cluster| cluster.format_version) {
        Some(agreed) if agreed > handled.newest => Err(Refusal::BuildTooOld { node, handled, agreed }),
        Some(agreed) if agreed < handled.oldest => Err(Refusal::BuildTooNew { node, handled, agreed }),
        _ => Ok(()),
    }
}
