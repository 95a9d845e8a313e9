//! How many bytes of dead letters a core may write for a tenant that has a quota of stored bytes.
//!
//! The tenant's usage is counted only twice a second, and failing consumers can write far more than a quota in that
//! time. So each core keeps to its share of what is left, and charges itself with what no count may have seen yet.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::time::Duration;

use weirline_record::TenantId;

use crate::parts::Parts;

/// By then every node has counted a write.
const COUNTED_AFTER: Duration = Duration::from_millis(1_500);
/// Without it, the shares would come ever closer to the quota and never reach it.
const LEAST_SHARE_BYTES: u64 = 256 << 10;
/// A write takes whole blocks.
const BLOCK_BYTES: u64 = 4 << 10;

/// The core's latest writes for tenants with a quota, oldest first.
#[derive(Default)]
pub(crate) struct Allowance(RefCell<VecDeque<(Duration, TenantId, u64)>>);

impl Allowance {
    /// `None` for a tenant without a quota.
    pub fn room(&self, parts: &Parts, tenant: TenantId) -> Option<u64> {
        let (mut writes, now) = (self.0.borrow_mut(), parts.core.runtime.now());
        while writes.pop_front_if(|(at, ..)| *at + COUNTED_AFTER <= now).is_some() {}
        let left = parts.access.quotas.stored_bytes_left(tenant)?;
        let cores: u64 = parts.core.view.state().members.values().map(|member| u64::from(member.profile.cores)).sum();
        let share = if left == 0 { 0 } else { (left / cores.max(1)).max(LEAST_SHARE_BYTES) };
        let uncounted = writes.iter().filter(|(_, payer, _)| *payer == tenant).map(|&(.., bytes)| bytes);
        Some(share.saturating_sub(uncounted.sum()))
    }

    pub fn charge(&self, tenant: TenantId, bytes: u64, now: Duration) {
        self.0.borrow_mut().push_back((now, tenant, bytes.next_multiple_of(BLOCK_BYTES)));
    }
}
