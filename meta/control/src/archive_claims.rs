//! The cluster's claim on its folder in the archive, which keeps a copy of the cluster from changing that folder.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weirline_record::NodeId;

use crate::{Outcome, Refusal, State};

/// Where a node runs. A copy of its files does not carry this along.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Site {
    /// Differs for a data directory that was copied file by file.
    pub directory: u64,
    /// Differs for a copy of the whole disk too, and after each start of the machine.
    pub mount: u64,
}

/// Two copies of a cluster count alike, and draw different random numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub number: u64,
    /// Drawn anew when a copy takes over a store without claims, so that it takes over no other.
    pub line: u64,
    pub random: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ArchiveClaims {
    pub latest: Claim,
    /// For each member that there was at a claim: where it was when it last made one itself.
    pub sites: BTreeMap<NodeId, Option<Site>>,
}

impl ArchiveClaims {
    /// Whether a claim in the store was made by another copy of the cluster, which has got at least as far.
    pub fn is_foreign(&self, claim: Claim) -> bool {
        claim.line != self.latest.line || (claim.number >= self.latest.number && claim != self.latest)
    }
}

pub(crate) fn apply(state: &mut State, node: NodeId, site: Site, claim: Claim) -> Result<Outcome, Refusal> {
    let ArchiveClaims { latest, sites } = &mut state.archive_claims;
    if claim.number != latest.number + 1 {
        return Err(Refusal::Outdated);
    }
    *latest = claim;
    *sites = state.members.keys().map(|member| (*member, sites.get(member).copied().flatten())).collect();
    sites.insert(node, Some(site));
    Ok(Outcome::Done)
}
