//! How one quota is shared among cores and nodes.
//!
//! Ten times a second the first core of each node gathers what its cores have spent, and tells the other cores and
//! the other nodes. Every fifth round also counts connections and stored bytes. No request waits for any of this, and
//! a report that is lost only lets a tenant have more.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::ready;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use weirline_record::{NodeId, TenantId};

use super::Note;
use super::quota::{Spending, add};
use crate::rpc::Request;
use crate::shard::Shard;

const ROUND: Duration = Duration::from_millis(100);
const ROUNDS_A_COUNT: u64 = 5;
/// A node that has been silent for this long has lost its connections and its partitions to others.
const COUNT_LIFE: Duration = Duration::from_secs(3);

type Counts = BTreeMap<TenantId, u64>;

/// What the tenants hold on one node.
#[derive(Clone, Serialize, Deserialize)]
struct Holdings {
    connections: Counts,
    /// In the partitions that the node leads, so that replicas count once.
    stored_bytes: Counts,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Report {
    node: NodeId,
    spent: Spending,
    holdings: Option<Holdings>,
}

/// Each other node's holdings, and when they were heard of. Used on the first core alone.
#[derive(Default)]
pub(super) struct Reports(RefCell<BTreeMap<NodeId, (Duration, Holdings)>>);

fn sum<'a>(parts: impl Iterator<Item = &'a Counts>) -> Counts {
    parts.flatten().fold(Counts::new(), |mut total, (&tenant, count)| {
        *total.entry(tenant).or_default() += count;
        total
    })
}

pub(super) async fn make_rounds(shard: Rc<Shard>) {
    shard.admission.changed.until(|| shard.state().tenants.revision() > 0).await;
    for round in 0.. {
        if shard.presence.is_leaving() {
            return;
        }
        let counting = round % ROUNDS_A_COUNT == 0;
        let gather = move |shard: Rc<Shard>| {
            ready((shard.admission.meters.spent.take(), if counting { shard.led_bytes() } else { Counts::new() }))
        };
        let (spent, stored): (Vec<_>, Vec<_>) = shard.on_all_cores(gather).await.into_iter().unzip();
        let holdings = counting.then(|| shard.count_holdings(sum(stored.iter())));
        let report = Report { node: shard.address.node, spent: shard.charge_other_cores(spent), holdings };
        if counting || !report.spent.is_empty() {
            for to in shard.live_first_cores().into_iter().filter(|to| to.node != report.node) {
                let (sender, request) = (shard.clone(), Request::Admission(Note::Usage(report.clone())));
                shard.runtime.spawn(async move { drop(sender.call_within(to, request, ROUND).await) });
            }
        }
        shard.runtime.sleep(ROUND).await;
    }
}

impl Shard {
    fn led_bytes(&self) -> Counts {
        let mut bytes = Counts::new();
        for (id, group) in self.partitions.replicas.groups().into_iter().filter(|(_, group)| group.is_ready_leader()) {
            if let Some(tenant) = self.state().topics.get(id.topic).map(|topic| topic.tenant) {
                *bytes.entry(tenant).or_default() += group.status().stored_bytes;
            }
        }
        bytes
    }

    /// Tells each core the cluster's stored bytes, and gives this node's holdings.
    fn count_holdings(self: &Rc<Self>, stored_bytes: Counts) -> Holdings {
        let total = {
            let (mut reports, now) = (self.admission.reports.0.borrow_mut(), self.runtime.now());
            reports.retain(|_, (heard, _)| now < *heard + COUNT_LIFE);
            sum(reports.values().map(|(_, holdings)| &holdings.stored_bytes).chain([&stored_bytes]))
        };
        self.tell_all_cores(move |shard| shard.admission.meters.stored_bytes.borrow_mut().clone_from(&total));
        Holdings { connections: self.admission.meters.connections.borrow().clone(), stored_bytes }
    }

    /// Charges each core with what the others have spent, and gives the node's total.
    fn charge_other_cores(self: &Rc<Self>, spent: Vec<Spending>) -> Spending {
        let mut total = Spending::new();
        spent.iter().flatten().for_each(|(&tenant, &amounts)| add(&mut total, tenant, amounts));
        if !total.is_empty() {
            let shared = Arc::new((total.clone(), spent));
            self.tell_all_cores(move |shard| {
                for (tenant, [events, bytes]) in &shared.0 {
                    let own = shared.1[usize::from(shard.address.core.0)].get(tenant).unwrap_or(&[0, 0]);
                    shard.debit(*tenant, [events - own[0], bytes - own[1]]);
                }
            });
        }
        total
    }

    pub(super) fn take_report(self: &Rc<Self>, Report { node, spent, holdings }: Report) {
        if let Some(holdings) = holdings {
            self.admission.reports.0.borrow_mut().insert(node, (self.runtime.now(), holdings));
        }
        if !spent.is_empty() {
            self.tell_all_cores(move |shard| {
                for (&tenant, &amounts) in &spent {
                    shard.debit(tenant, amounts);
                }
            });
        }
    }

    /// In the whole cluster. Only the first core knows.
    pub(super) fn connections_of(&self, tenant: TenantId) -> u64 {
        let (here, reports) = (self.admission.meters.connections.borrow(), self.admission.reports.0.borrow());
        let nodes = reports.values().map(|(_, holdings)| &holdings.connections).chain([&*here]);
        nodes.filter_map(|counts| counts.get(&tenant)).sum()
    }
}
