//! The quotas that change too fast for the metadata log: publish rates, connections and stored bytes.
//!
//! Each core holds a copy of a tenant's one allowance, and charges it with what the other cores have spent too.
//! A request is let in while the allowance is not used up, and then charged in full. So a batch of any size can pass,
//! and whatever is overdrawn is paid back before the next.

mod bucket;
mod sharing;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::ready;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use weirline_control::{Exceeded, Quota};
use weirline_core::{Core, FIRST_CORE, Problem, Report};
use weirline_partition::{Partitions, Replicas};
use weirline_record::{Address, TenantId};
use weirline_runtime::{Siblings, Signal};

use self::bucket::Bucket;
use self::sharing::{Counts, Holdings, OtherNodes, Spending, Usage, add, sum};
use crate::Context;

/// A refusal is held back this long, so that a client that retries at once cannot keep a core busy with refusing.
const REFUSAL_DELAY: Duration = Duration::from_millis(50);
/// The most that a paced producer waits beyond its tenant's debt. It is less than a burst, so no allowance is lost.
const LONGEST_STAGGER: Duration = Duration::from_millis(100);
const ROUND: Duration = Duration::from_millis(100);
const ROUNDS_A_COUNT: u64 = 5;
pub(crate) const RATES: [Quota; 2] = [Quota::PublishEventsPerS, Quota::PublishBytesPerS];

/// One core's meters.
pub struct Quotas {
    core: Rc<Core>,
    replicas: Rc<Replicas>,
    siblings: Siblings<Quotas>,
    /// The tenants have changed.
    changed: Signal,
    buckets: RefCell<BTreeMap<TenantId, [Bucket; 2]>>,
    /// Since the other cores were last told.
    spent: RefCell<Spending>,
    /// In the whole cluster, as last heard.
    stored_bytes: RefCell<Counts>,
    /// To this node. The first core counts them for all.
    connections: RefCell<Counts>,
    /// Used on the first core alone.
    others: RefCell<OtherNodes>,
    refusals: RefCell<BTreeMap<(TenantId, Quota), u64>>,
}

/// A connection's place in its tenant's quota, given back when this is dropped.
pub struct Connected {
    quotas: Rc<Quotas>,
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
        let leave = move |quotas: &Rc<Quotas>| {
            let mut connections = quotas.connections.borrow_mut();
            connections.entry(tenant).and_modify(|count| *count -= 1);
            if connections.get(&tenant) == Some(&0) {
                connections.remove(&tenant);
            }
        };
        let quotas = &self.quotas;
        if quotas.core.address.core == FIRST_CORE { leave(quotas) } else { quotas.siblings.send(FIRST_CORE, leave) }
    }
}

impl Quotas {
    pub(crate) fn new(core: &Rc<Core>, partitions: &Partitions, changed: &Signal) -> Rc<Quotas> {
        let quotas = Rc::new_cyclic(|me| Quotas {
            core: core.clone(),
            replicas: partitions.replicas.clone(),
            siblings: core.cores.siblings(me),
            changed: changed.clone(),
            buckets: RefCell::default(),
            spent: RefCell::default(),
            stored_bytes: RefCell::default(),
            connections: RefCell::default(),
            others: RefCell::default(),
            refusals: RefCell::default(),
        });
        core.control.on_quota_refusal(&quotas, Quotas::count_refusal);
        core.peers.handle(&quotas, |quotas, usage: Usage| async move {
            quotas.take_usage(usage);
            Ok(())
        });
        quotas
    }

    /// Counts a connection as the caller's tenant's. The operator's count for nobody, so no quota can lock them out.
    pub async fn connect(&self, context: &Context) -> Result<Option<Connected>, Problem> {
        if context.is_operator() {
            return Ok(None);
        }
        let tenant = context.tenant();
        let counted = self.siblings.on(FIRST_CORE, move |quotas| {
            *quotas.connections.borrow_mut().entry(tenant).or_default() += 1;
            ready(quotas.known_connections(tenant))
        });
        let connected = Connected { quotas: self.siblings.own(), tenant };
        let limit = self.core.view.state().tenants.limit(tenant, Quota::Connections);
        // Without a limit nothing depends on the answer, and the other core need not be waited for.
        match limit {
            Some(limit) if counted.await > limit => {
                drop(connected);
                let problem = self.exceeded(Exceeded { tenant, quota: Quota::Connections, limit });
                self.core.runtime.sleep(REFUSAL_DELAY).await;
                Err(problem)
            }
            _ => Ok(Some(connected)),
        }
    }

    /// Waits until the tenant's rates allow a publish. A producer's batch is charged but never refused for
    /// them: an adapter calls this before it reads each batch, and so slows its producer down.
    pub async fn pace(&self, context: &Context) {
        let mut counted = false;
        while let Some((exceeded, wait)) = self.overdrawn(context.tenant()) {
            if !std::mem::replace(&mut counted, true) {
                self.count_refusal(exceeded);
            }
            // A batch is charged once it is read, so connections that woke together would all pass on one allowance.
            let wait = wait + (wait / 4).min(LONGEST_STAGGER) * (self.core.runtime.random() % 1024) as u32 / 1024;
            self.core.runtime.timeout(wait, self.changed.listen()).await;
        }
    }

    /// How long [`Quotas::pace`] would wait now, for a protocol that can tell its client.
    pub fn debt(&self, context: &Context) -> Duration {
        self.overdrawn(context.tenant()).map_or(Duration::ZERO, |(_, wait)| wait)
    }

    fn rates_of(&self, tenant: TenantId) -> Option<[Option<u64>; 2]> {
        let state = self.core.view.state();
        let quotas = &state.tenants.get(tenant)?.quotas;
        Some(RATES.map(|quota| quotas.get(&quota).copied())).filter(|rates| *rates != [None; 2])
    }

    /// The rate that keeps the tenant waiting longest, and for how long.
    fn overdrawn(&self, tenant: TenantId) -> Option<(Exceeded, Duration)> {
        let (rates, mut buckets) = (self.rates_of(tenant)?, self.buckets.borrow_mut());
        let (buckets, now) = (buckets.get_mut(&tenant)?, self.core.runtime.now());
        let waits = buckets.iter_mut().zip(rates).zip(RATES).filter_map(|((bucket, limit), quota)| {
            Some((Exceeded { tenant, quota, limit: limit? }, bucket.at(limit?).wait(now)))
        });
        waits.max_by_key(|&(_, wait)| wait).filter(|(_, wait)| !wait.is_zero())
    }

    /// Refuses a publish for the tenant's rates or stored bytes.
    pub fn check(&self, context: &Context) -> Result<(), Problem> {
        self.check_stored_bytes(context)?;
        match self.overdrawn(context.tenant()) {
            Some((exceeded, wait)) => Err(self.exceeded(exceeded).with_retry_after(wait)),
            None => Ok(()),
        }
    }

    pub(crate) async fn check_slowly(&self, context: &Context) -> Result<(), Problem> {
        let checked = self.check(context);
        if checked.is_err() {
            self.core.runtime.sleep(REFUSAL_DELAY).await;
        }
        checked
    }

    pub fn check_stored_bytes(&self, context: &Context) -> Result<(), Problem> {
        let (tenant, quota) = (context.tenant(), Quota::StoredBytes);
        match self.spent_storage_quota(tenant) {
            Some(limit) => Err(self.exceeded(Exceeded { tenant, quota, limit })),
            None => Ok(()),
        }
    }

    /// The tenant's quota of stored bytes, if it has reached it.
    pub fn spent_storage_quota(&self, tenant: TenantId) -> Option<u64> {
        self.core
            .view
            .state()
            .tenants
            .limit(tenant, Quota::StoredBytes)
            .filter(|&limit| self.stored_bytes_of(tenant) >= limit)
    }

    /// What the tenant's quota of stored bytes still allows, if it has one.
    pub fn stored_bytes_left(&self, tenant: TenantId) -> Option<u64> {
        let limit = self.core.view.state().tenants.limit(tenant, Quota::StoredBytes)?;
        Some(limit.saturating_sub(self.stored_bytes_of(tenant)))
    }

    pub(crate) fn stored_bytes_of(&self, tenant: TenantId) -> u64 {
        self.stored_bytes.borrow().get(&tenant).copied().unwrap_or(0)
    }

    /// Charges a publish that was taken here.
    pub fn charge(&self, context: &Context, events: usize, bytes: usize) {
        let amounts = [events as u64, bytes as u64];
        if self.debit(context.tenant(), amounts) {
            add(&mut self.spent.borrow_mut(), context.tenant(), amounts);
        }
    }

    /// Charges this core's copy of the allowance, and says whether the tenant has one.
    fn debit(&self, tenant: TenantId, amounts: [u64; 2]) -> bool {
        let Some(rates) = self.rates_of(tenant) else { return false };
        let (mut buckets, now) = (self.buckets.borrow_mut(), self.core.runtime.now());
        for ((bucket, rate), amount) in buckets.entry(tenant).or_default().iter_mut().zip(rates).zip(amounts) {
            if let Some(rate) = rate {
                bucket.at(rate).charge(now, amount);
            }
        }
        true
    }

    fn count_refusal(&self, exceeded: Exceeded) {
        *self.refusals.borrow_mut().entry((exceeded.tenant, exceeded.quota)).or_default() += 1;
    }

    /// Counts a refusal, and gives it.
    pub fn exceeded(&self, exceeded: Exceeded) -> Problem {
        self.count_refusal(exceeded);
        exceeded.into()
    }

    pub(crate) fn report(&self, out: &mut Report) {
        let family = out.counter("quota_refusals", "Requests refused, and batches held back, for a quota");
        for (&(tenant, quota), &count) in &*self.refusals.borrow() {
            if let Some(tenant) = self.core.view.state().tenants.get(tenant) {
                family.with(&[("tenant", &tenant.name), ("quota", quota.name())], count);
            }
        }
    }

    pub(crate) fn forget_deleted_tenants(&self) {
        let state = self.core.view.state();
        self.buckets.borrow_mut().retain(|&tenant, _| state.tenants.get(tenant).is_some());
        self.refusals.borrow_mut().retain(|&(tenant, _), _| state.tenants.get(tenant).is_some());
    }

    /// In the whole cluster.
    pub(crate) async fn connections_of(&self, tenant: TenantId) -> u64 {
        self.siblings.on(FIRST_CORE, move |quotas| ready(quotas.known_connections(tenant))).await
    }

    /// Only the first core knows.
    fn known_connections(&self, tenant: TenantId) -> u64 {
        self.others.borrow().connections_of(tenant) + self.connections.borrow().get(&tenant).unwrap_or(&0)
    }

    /// The rounds that [`sharing`] describes. Runs on the first core.
    pub(crate) async fn share(self: Rc<Self>) {
        self.changed.until(|| self.core.view.state().tenants.revision() > 0).await;
        for round in (0..).take_while(|_| !self.core.presence.is_leaving()) {
            let counting = round % ROUNDS_A_COUNT == 0;
            let gather = move |quotas: Rc<Quotas>| {
                ready((quotas.spent.take(), if counting { quotas.led_bytes() } else { Counts::new() }))
            };
            let (spent, stored): (Vec<_>, Vec<_>) = self.siblings.on_all(gather).await.into_iter().unzip();
            let holdings = counting.then(|| self.count_holdings(sum(stored.iter())));
            let usage = Usage { node: self.core.address.node, spent: self.charge_other_cores(spent), holdings };
            if counting || !usage.spent.is_empty() {
                let live = self.core.view.state().live_nodes();
                for node in live.into_iter().filter(|&node| node != usage.node) {
                    let (peers, to, usage) =
                        (self.core.peers.clone(), Address { node, core: FIRST_CORE }, usage.clone());
                    self.core.runtime.spawn(async move { drop(peers.call_within(to, usage, ROUND).await) });
                }
            }
            self.core.runtime.sleep(ROUND).await;
        }
    }

    fn led_bytes(&self) -> Counts {
        let mut bytes = Counts::new();
        for (id, group) in self.replicas.groups().into_iter().filter(|(_, group)| group.is_ready_leader()) {
            if let Some(topic) = self.core.view.state().topics.get(id.topic) {
                *bytes.entry(topic.payer()).or_default() += weirline_partition::kept_bytes(topic, &group);
            }
        }
        bytes
    }

    /// Tells each core the cluster's stored bytes, and gives this node's holdings.
    fn count_holdings(&self, stored_bytes: Counts) -> Holdings {
        let total = self.others.borrow_mut().stored_bytes_with(&stored_bytes, self.core.runtime.now());
        self.siblings.tell_all(move |quotas| quotas.stored_bytes.borrow_mut().clone_from(&total));
        Holdings { connections: self.connections.borrow().clone(), stored_bytes }
    }

    /// Charges each core with what the others have spent, and gives the node's total.
    fn charge_other_cores(&self, spent: Vec<Spending>) -> Spending {
        let mut total = Spending::new();
        spent.iter().flatten().for_each(|(&tenant, &amounts)| add(&mut total, tenant, amounts));
        if !total.is_empty() {
            let shared = Arc::new((total.clone(), spent));
            self.siblings.tell_all(move |quotas| {
                for (tenant, [events, bytes]) in &shared.0 {
                    let own = shared.1[usize::from(quotas.core.address.core.0)].get(tenant).unwrap_or(&[0, 0]);
                    quotas.debit(*tenant, [events - own[0], bytes - own[1]]);
                }
            });
        }
        total
    }

    fn take_usage(&self, Usage { node, spent, holdings }: Usage) {
        if let Some(holdings) = holdings {
            self.others.borrow_mut().note(node, holdings, self.core.runtime.now());
        }
        if !spent.is_empty() {
            self.siblings.tell_all(move |quotas| {
                for (&tenant, &amounts) in &spent {
                    quotas.debit(tenant, amounts);
                }
            });
        }
    }
}
