//! The quotas that change too fast for the metadata log: publish rates, connections and stored bytes.
//!
//! Each core holds a copy of a tenant's one allowance, and `sharing` charges it with what the other cores have spent.
//! A request is let in while the allowance is not used up, and then charged in full. So a batch of any size can pass,
//! and whatever is overdrawn is paid back before the next.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::ready;
use std::rc::Rc;
use std::time::Duration;

use weirline_control::{Exceeded, Quota};
use weirline_record::TenantId;

use super::Context;
use crate::shard::{FIRST_CORE, Shard};
use crate::{Engine, Family, Problem};

/// How much of its rate a tenant can save up.
const BURST: Duration = Duration::from_secs(1);
/// A refusal is held back this long, so that a client that retries at once cannot keep a core busy with refusing.
const REFUSAL_DELAY: Duration = Duration::from_millis(50);
/// The most that a paced producer waits beyond its tenant's debt. It is less than [`BURST`], so no allowance is lost.
const LONGEST_STAGGER: Duration = Duration::from_millis(100);
pub(super) const RATES: [Quota; 2] = [Quota::PublishEventsPerS, Quota::PublishBytesPerS];

/// Events and bytes, in the order of [`RATES`].
pub(super) type Spending = BTreeMap<TenantId, [u64; 2]>;

/// An allowance, as the moment up to which it has been spent.
#[derive(Default)]
struct Bucket {
    rate: u64,
    spent_until: Duration,
}

impl Bucket {
    /// A new rate starts afresh, so that raising it lifts a debt at once.
    fn at(&mut self, rate: u64) -> &mut Bucket {
        if self.rate != rate {
            *self = Bucket { rate, spent_until: Duration::ZERO };
        }
        self
    }

    fn wait(&self, now: Duration) -> Duration {
        self.spent_until.saturating_sub(now + BURST)
    }

    fn charge(&mut self, now: Duration, amount: u64) {
        let nanos = u128::from(amount) * 1_000_000_000 / u128::from(self.rate.max(1));
        self.spent_until = self.spent_until.max(now) + Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX));
    }
}

#[derive(Default)]
pub(super) struct Meters {
    buckets: RefCell<BTreeMap<TenantId, [Bucket; 2]>>,
    /// Since the other cores were last told.
    pub(super) spent: RefCell<Spending>,
    /// In the whole cluster, as last heard.
    pub(super) stored_bytes: RefCell<BTreeMap<TenantId, u64>>,
    /// To this node. The first core counts them for all.
    pub(super) connections: RefCell<BTreeMap<TenantId, u64>>,
    refusals: RefCell<BTreeMap<(TenantId, Quota), u64>>,
}

/// A connection's place in its tenant's quota, given back when this is dropped.
pub struct Connected {
    shard: Rc<Shard>,
    tenant: TenantId,
}

impl Connected {
    pub fn is_for(&self, context: &Context) -> bool {
        self.tenant == context.tenant()
    }
}

impl Drop for Connected {
    fn drop(&mut self) {
        let tenant = self.tenant;
        let leave = move |shard: &Rc<Shard>| {
            let mut connections = shard.admission.meters.connections.borrow_mut();
            connections.entry(tenant).and_modify(|count| *count -= 1);
            if connections.get(&tenant) == Some(&0) {
                connections.remove(&tenant);
            }
        };
        if self.shard.address.core == FIRST_CORE { leave(&self.shard) } else { self.shard.send_job(FIRST_CORE, leave) }
    }
}

impl Engine {
    /// Counts a connection as the caller's tenant's. The operator's count for nobody, so no quota can lock them out.
    pub async fn connect(&self, context: &Context) -> Result<Option<Connected>, Problem> {
        if context.is_operator() {
            return Ok(None);
        }
        let (shard, tenant) = (&self.shard, context.tenant());
        let counted = shard.on_core(FIRST_CORE, move |shard| {
            *shard.admission.meters.connections.borrow_mut().entry(tenant).or_default() += 1;
            ready(shard.connections_of(tenant))
        });
        let connected = Connected { shard: shard.clone(), tenant };
        let limit = shard.state().tenants.limit(tenant, Quota::Connections);
        // Without a limit nothing depends on the answer, and the other core need not be waited for.
        match limit {
            Some(limit) if counted.await > limit => {
                drop(connected);
                let problem = shard.exceeded(Exceeded { tenant, quota: Quota::Connections, limit });
                shard.runtime.sleep(REFUSAL_DELAY).await;
                Err(problem)
            }
            _ => Ok(Some(connected)),
        }
    }

    /// Waits until the tenant's rates allow a publish. [`Engine::publish_batch`] charges them but never refuses for
    /// them: an adapter calls this before it reads each batch, and so slows its producer down.
    pub async fn pace(&self, context: &Context) {
        let shard = &self.shard;
        let mut counted = false;
        while let Some((exceeded, wait)) = shard.overdrawn(context.tenant()) {
            if !std::mem::replace(&mut counted, true) {
                shard.count_refusal(exceeded);
            }
            // A batch is charged once it is read, so connections that woke together would all pass on one allowance.
            let wait = wait + (wait / 4).min(LONGEST_STAGGER) * (shard.runtime.random() % 1024) as u32 / 1024;
            shard.runtime.timeout(wait, shard.admission.changed.listen()).await;
        }
    }
}

impl Shard {
    fn rates_of(&self, tenant: TenantId) -> Option<[Option<u64>; 2]> {
        let state = self.state();
        let quotas = &state.tenants.get(tenant)?.quotas;
        Some(RATES.map(|quota| quotas.get(&quota).copied())).filter(|rates| *rates != [None; 2])
    }

    /// The rate that keeps the tenant waiting longest, and for how long.
    fn overdrawn(&self, tenant: TenantId) -> Option<(Exceeded, Duration)> {
        let (rates, mut buckets) = (self.rates_of(tenant)?, self.admission.meters.buckets.borrow_mut());
        let (buckets, now) = (buckets.get_mut(&tenant)?, self.runtime.now());
        let waits = buckets.iter_mut().zip(rates).zip(RATES).filter_map(|((bucket, limit), quota)| {
            Some((Exceeded { tenant, quota, limit: limit? }, bucket.at(limit?).wait(now)))
        });
        waits.max_by_key(|&(_, wait)| wait).filter(|(_, wait)| !wait.is_zero())
    }

    /// Refuses a publish for the tenant's rates or stored bytes.
    pub(crate) fn check_quotas(&self, context: &Context) -> Result<(), Problem> {
        self.check_stored_bytes(context)?;
        match self.overdrawn(context.tenant()) {
            Some((exceeded, wait)) => Err(self.exceeded(exceeded).with_retry_after(wait)),
            None => Ok(()),
        }
    }

    pub(super) async fn check_quotas_slowly(&self, context: &Context) -> Result<(), Problem> {
        let checked = self.check_quotas(context);
        if checked.is_err() {
            self.runtime.sleep(REFUSAL_DELAY).await;
        }
        checked
    }

    pub(crate) fn check_stored_bytes(&self, context: &Context) -> Result<(), Problem> {
        let (tenant, quota) = (context.tenant(), Quota::StoredBytes);
        match self.spent_storage_quota(tenant) {
            Some(limit) => Err(self.exceeded(Exceeded { tenant, quota, limit })),
            None => Ok(()),
        }
    }

    /// The tenant's quota of stored bytes, if it has reached it.
    pub(crate) fn spent_storage_quota(&self, tenant: TenantId) -> Option<u64> {
        self.state().tenants.limit(tenant, Quota::StoredBytes).filter(|&limit| self.stored_bytes_of(tenant) >= limit)
    }

    pub(super) fn stored_bytes_of(&self, tenant: TenantId) -> u64 {
        self.admission.meters.stored_bytes.borrow().get(&tenant).copied().unwrap_or(0)
    }

    /// Charges a publish that was taken here.
    pub(crate) fn charge(&self, context: &Context, events: usize, bytes: usize) {
        let amounts = [events as u64, bytes as u64];
        if self.debit(context.tenant(), amounts) {
            add(&mut self.admission.meters.spent.borrow_mut(), context.tenant(), amounts);
        }
    }

    /// Charges this core's copy of the allowance, and says whether the tenant has one.
    pub(super) fn debit(&self, tenant: TenantId, amounts: [u64; 2]) -> bool {
        let Some(rates) = self.rates_of(tenant) else { return false };
        let (mut buckets, now) = (self.admission.meters.buckets.borrow_mut(), self.runtime.now());
        for ((bucket, rate), amount) in buckets.entry(tenant).or_default().iter_mut().zip(rates).zip(amounts) {
            if let Some(rate) = rate {
                bucket.at(rate).charge(now, amount);
            }
        }
        true
    }

    pub(crate) fn count_refusal(&self, exceeded: Exceeded) {
        *self.admission.meters.refusals.borrow_mut().entry((exceeded.tenant, exceeded.quota)).or_default() += 1;
    }

    pub(crate) fn exceeded(&self, exceeded: Exceeded) -> Problem {
        self.count_refusal(exceeded);
        exceeded.into()
    }

    pub(super) fn report_refusals(&self, family: &mut Family) {
        for (&(tenant, quota), &count) in &*self.admission.meters.refusals.borrow() {
            if let Some(tenant) = self.state().tenants.get(tenant) {
                family.with(&[("tenant", &tenant.name), ("quota", quota.name())], count);
            }
        }
    }

    pub(super) fn forget_deleted_tenants(&self) {
        let (state, meters) = (self.state(), &self.admission.meters);
        meters.buckets.borrow_mut().retain(|&tenant, _| state.tenants.get(tenant).is_some());
        meters.refusals.borrow_mut().retain(|&(tenant, _), _| state.tenants.get(tenant).is_some());
    }
}

pub(super) fn add(spending: &mut Spending, tenant: TenantId, [events, bytes]: [u64; 2]) {
    let total = spending.entry(tenant).or_default();
    *total = [total[0].saturating_add(events), total[1].saturating_add(bytes)];
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_time_saves_up_one_second_and_no_more() {
        let (mut bucket, now) = (Bucket::default(), Duration::from_secs(1000));
        bucket.at(10).charge(now, 10);
        assert_eq!(bucket.wait(now), Duration::ZERO);
        bucket.charge(now, 1);
        assert_eq!(bucket.wait(now), Duration::from_millis(100));
    }

    #[test]
    fn overdraft_is_paid_back_unless_the_rate_changes() {
        let (mut bucket, now) = (Bucket::default(), Duration::ZERO);
        bucket.at(10).charge(now, 100);
        assert_eq!(bucket.at(10).wait(now), Duration::from_secs(9));
        assert_eq!(bucket.at(1000).wait(now), Duration::ZERO);
    }
}
