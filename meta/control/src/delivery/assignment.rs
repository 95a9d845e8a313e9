//! Who may move one cursor, and from where. How far it has got is known to its cursor group alone.

use serde::{Deserialize, Serialize};
use weirline_cursors::{Origin, Tenure};
use weirline_record::{Address, Epoch};

/// A core's right to deliver from a cursor. It ends with its node's session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub holder: Address,
    pub session: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub tenure: Tenure,
    pub lease: Option<Lease>,
    /// The core whose session ended while it had the lease, until somebody takes it.
    pub lapsed: Option<Address>,
}

impl Assignment {
    pub(crate) fn new(origin: Origin) -> Assignment {
        Assignment { tenure: Tenure { epoch: Epoch(0), origin }, lease: None, lapsed: None }
    }

    pub fn holder(&self) -> Option<Address> {
        self.lease.map(|lease| lease.holder)
    }

    /// Makes every delivery so far stale.
    pub(super) fn start_epoch(&mut self) {
        self.tenure.epoch.0 += 1;
    }

    pub(super) fn hand_to(&mut self, lease: Option<Lease>) {
        self.start_epoch();
        (self.lease, self.lapsed) = (lease, None);
    }
}
