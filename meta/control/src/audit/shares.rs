//! How the tenants share the trail's partition of changes.
//!
//! A tenant's record goes there only while the tenant has used less than is still free. So however many tenants flood,
//! they never fill it within its retention, and one leaves at least as much to the others as it takes. What goes beyond
//! is *surplus*, and is written to another partition. No change is refused for it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// One in so many bytes of the partition is left to the operator, whose records are never surplus.
const OPERATORS_PART: u64 = 4;

/// The partition's retention.
#[derive(Clone, Copy)]
pub(super) struct Space {
    pub bytes: u64,
    pub retention_ms: u64,
}

/// Use is counted for this period and the last, each at least as long as the retention.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Shares {
    period_began_ms: u64,
    /// In the last period and in this one. Each tenant here has used some of the space, which bounds them.
    tenants: BTreeMap<String, [u64; 2]>,
    total: [u64; 2],
}

impl Shares {
    /// Counts a record, unless it is beyond its tenant's share, and says whether it did.
    pub(super) fn take(&mut self, tenant: &str, bytes: u64, time_ms: u64, space: Space) -> bool {
        if time_ms.saturating_sub(self.period_began_ms) >= space.retention_ms {
            self.period_began_ms = time_ms;
            self.tenants.retain(|_, used| used[1] > 0);
            self.tenants.values_mut().chain([&mut self.total]).for_each(|used| *used = [used[1], 0]);
        }
        let free = (space.bytes - space.bytes / OPERATORS_PART).saturating_sub(self.total.iter().sum());
        if self.tenants.get(tenant).map_or(0, |used| used.iter().sum()) + bytes > free {
            return false;
        }
        self.tenants.entry(tenant.to_owned()).or_default()[1] += bytes;
        self.total[1] += bytes;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPACE: Space = Space { bytes: 800, retention_ms: 100 };

    fn flood(shares: &mut Shares, tenant: &str, time_ms: u64) -> usize {
        (0..1000).filter(|_| shares.take(tenant, 1, time_ms, SPACE)).count()
    }

    #[test]
    fn each_flood_takes_half_of_what_is_free_and_counts_for_a_whole_retention() {
        let mut shares = Shares::default();
        assert_eq!(["a", "b", "c", "a"].map(|tenant| flood(&mut shares, tenant, 99)), [300, 150, 75, 0]);
        assert_eq!([100, 199, 200].map(|time_ms| flood(&mut shares, "a", time_ms)), [0, 0, 300]);
    }
}
