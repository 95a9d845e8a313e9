//! Counts the bytes of one core's answers until they are on the wire, or their connection is gone.
//!
//! Past the limit only the tenants that hold much of it are refused, so one that reads nothing stops no other.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use weirline_record::TenantId;

/// A tenant with less than this part of the limit is served up to twice the limit.
const SMALL_PART: usize = 16;
/// From this many on, the counts that nothing refers to are forgotten.
const KEPT_COUNTS: usize = 256;

type Count = Arc<AtomicUsize>;

#[derive(Default)]
pub(crate) struct Unsent {
    total: Count,
    tenants: RefCell<BTreeMap<TenantId, Count>>,
}

/// The core's count and one tenant's.
#[derive(Clone)]
pub(crate) struct Account([Count; 2]);

impl Unsent {
    pub(crate) fn has_room(&self, tenant: TenantId, limit: usize) -> bool {
        let own = || self.tenants.borrow().get(&tenant).map_or(0, |own| own.load(Relaxed));
        let total = self.total.load(Relaxed);
        total <= limit || total <= limit.saturating_mul(2) && own() < limit / SMALL_PART
    }

    pub(crate) fn account(&self, tenant: TenantId) -> Account {
        let mut tenants = self.tenants.borrow_mut();
        if tenants.len() >= KEPT_COUNTS && !tenants.contains_key(&tenant) {
            tenants.retain(|_, count| Arc::strong_count(count) > 1);
        }
        Account([self.total.clone(), tenants.entry(tenant).or_default().clone()])
    }
}

impl Account {
    pub(crate) fn track(&self, text: Vec<u8>) -> Bytes {
        for count in &self.0 {
            count.fetch_add(text.len(), Relaxed);
        }
        Bytes::from_owner(Tracked { text, account: self.clone() })
    }
}

struct Tracked {
    text: Vec<u8>,
    account: Account,
}

impl AsRef<[u8]> for Tracked {
    fn as_ref(&self) -> &[u8] {
        &self.text
    }
}

impl Drop for Tracked {
    fn drop(&mut self) {
        for count in &self.account.0 {
            count.fetch_sub(self.text.len(), Relaxed);
        }
    }
}
