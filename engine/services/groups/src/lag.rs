//! How far consumer groups are behind, for lists and for the metrics. A share group shows as its subscriptions.
//!
//! As in Kafka, a partition without a commit has no lag: where its consumer starts is the consumer's own choice.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use futures_util::{FutureExt, StreamExt, stream};
use serde::{Deserialize, Serialize};
use weirline_broker::service::cursors::{Leadership, Query, Reading};
use weirline_broker::service::{GroupId, tenant_name};
use weirline_broker::{AUDIT_TOPIC, Action, Broker, Context, Problem, Report, Scope};
use weirline_control::SYSTEM_TENANT;
use weirline_record::{Offset, PartitionId, TenantId, TopicId};

use crate::coordinator::Coordinator;
use crate::grants::living;
use crate::{Kind, Phase};

/// A leader that does not answer in this time leaves its figure unknown.
const PATIENCE: Duration = Duration::from_secs(1);
const ASKED_AT_ONCE: usize = 64;

#[derive(Clone)]
pub struct Lags(pub(crate) Rc<Coordinator>);

/// A consumer group, as far as it consumes one topic.
#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[schemars(rename = "Group")]
pub struct GroupView {
    pub name: String,
    pub topic: String,
    pub protocol: Kind,
    pub state: Phase,
    /// Those that subscribe to the topic.
    pub members: usize,
    /// Stored events beyond its commits. `null` before the first commit, and while a partition's end is unknown.
    pub lag: Option<u64>,
    pub commits: Vec<CommitView>,
}

#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[schemars(rename = "Commit")]
pub struct CommitView {
    pub partition: PartitionId,
    pub offset: i64,
    pub end_offset: Option<Offset>,
    pub lag: Option<u64>,
}

/// A tenant's groups that consume a topic, or any, without their lags.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Survey(TenantId, Option<TopicId>);

impl Query for Survey {
    const NAME: &'static str = "groups.survey";
    type Answer = Vec<GroupView>;

    fn answer(self, Reading { control, cursors }: Reading<'_>) -> Vec<GroupView> {
        let (Survey(tenant, only), mut views) = (self, Vec::new());
        let owner = |topic: &str| if topic == AUDIT_TOPIC { SYSTEM_TENANT } else { tenant };
        for (name, entry) in control.consumer_groups.of_tenant(tenant) {
            let Some(group) = living(cursors, entry.id).filter(|group| group.membership.header.kind != Kind::Share)
            else {
                continue;
            };
            let mut members = BTreeMap::from_iter(group.commits.keys().map(|&(topic, _)| (topic, 0)));
            for member in group.membership.members.values() {
                let named = member.topics.iter().filter_map(|name| Some(control.topics.named(owner(name), name)?.id));
                for topic in BTreeSet::from_iter(named.chain(member.assigned.subscribed.keys().copied())) {
                    *members.entry(topic).or_default() += 1;
                }
            }
            for (id, members) in members.into_iter().filter(|&(id, _)| only.is_none_or(|only| only == id)) {
                let Some(topic) = control.topics.get(id) else { continue };
                let commits = group.commits_in(id);
                views.push(GroupView {
                    name: name.to_owned(),
                    topic: topic.name.clone(),
                    protocol: group.membership.header.kind,
                    state: group.membership.phase(),
                    members,
                    lag: None,
                    commits: commits
                        .map(|(partition, it)| CommitView { partition, offset: it.offset, end_offset: None, lag: None })
                        .collect(),
                });
            }
        }
        views
    }
}

impl GroupView {
    /// Works out the lags, given the offsets that each partition keeps.
    pub fn measure(&mut self, kept: impl Fn(PartitionId) -> Option<Range<Offset>>) {
        for commit in &mut self.commits {
            let kept = kept(commit.partition);
            (commit.end_offset, commit.lag) =
                (kept.as_ref().map(|it| it.end), kept.as_ref().map(|it| lag(it, commit.offset)));
        }
        if !self.commits.is_empty() {
            self.lag = self.commits.iter().map(|commit| commit.lag).sum();
        }
    }
}

fn lag(kept: &Range<Offset>, committed: i64) -> u64 {
    kept.end.0.saturating_sub(kept.start.0.max(committed.try_into().unwrap_or(0)))
}

/// The offsets that each of these partitions keeps, as far as its leader says so in time.
async fn kept(broker: &Broker, logs: BTreeSet<GroupId>) -> BTreeMap<GroupId, Range<Offset>> {
    let ask = async |log| Some((log, broker.logs().kept(log).await.ok()?));
    let answers = stream::iter(logs).map(ask).buffer_unordered(ASKED_AT_ONCE);
    answers.take_until(broker.runtime().sleep(PATIENCE)).filter_map(async |answer| answer).collect().await
}

impl Lags {
    /// The groups that have members or commits in a topic, by name, as far as this core has heard of them.
    pub async fn of_topic(&self, context: &Context, topic: &str) -> Result<Vec<GroupView>, Problem> {
        let (broker, tenant) = (&self.0.broker, context.tenant());
        let topic = broker.access().topic_within(context, topic, Action::Inspect, Scope::AnySubscription).await?;

        let ask = |home| broker.cursor_groups().ask_any(home, Survey(tenant, Some(topic.id)), PATIENCE);
        let asked = self.homes(tenant).into_iter().map(ask);
        let mut views: Vec<GroupView> = try_join_all(asked).await?.into_iter().flatten().collect();
        views.retain(|view| context.may_within(Action::Inspect, &topic.name, Scope::Subscription(&view.name)));
        views.sort_by(|one, other| one.name.cmp(&other.name));
        let logs = views.iter().flat_map(|view| &view.commits).map(|commit| topic.group(commit.partition));
        let kept = kept(broker, logs.collect()).await;
        views.iter_mut().for_each(|view| view.measure(|partition| kept.get(&topic.group(partition)).cloned()));
        Ok(views)
    }

    /// Every group of a tenant in each of its topics, not yet [measured](GroupView::measure), and whether every
    /// coordinator answered. It checks no grant.
    pub async fn of_tenant(&self, tenant: TenantId, patience: Duration) -> (Vec<GroupView>, bool) {
        let ask = |home| self.0.broker.cursor_groups().glance(home, Survey(tenant, None), patience);
        let answers = join_all(self.homes(tenant).into_iter().map(ask)).await;
        let is_whole = answers.iter().all(Result::is_ok);
        (answers.into_iter().flatten().flatten().collect(), is_whole)
    }

    /// The cursor groups in which a tenant's groups live.
    fn homes(&self, tenant: TenantId) -> Vec<GroupId> {
        let homes: BTreeSet<_> =
            self.0.broker.control().state().consumer_groups.of_tenant(tenant).map(|it| it.1.home).collect();
        homes.into_iter().filter_map(|home| self.0.cursor_group(home)).collect()
    }
}

pub(crate) fn add_metrics(coordinator: &Rc<Coordinator>) {
    // Weakly, since the coordinator holds the broker.
    let reported = Rc::downgrade(coordinator);
    coordinator.broker.metrics().add_slow(move || {
        let coordinator = reported.upgrade();
        async move {
            match coordinator {
                Some(coordinator) => report(&coordinator.broker).await,
                None => Report::default(),
            }
        }
        .boxed_local()
    });
}

/// Of the groups that this core coordinates, so the figures add up over the nodes.
async fn report(broker: &Broker) -> Report {
    let (mut out, led) = (Report::default(), Leadership::all(broker.cursor_host()));
    let mut logs = BTreeSet::new();
    for leadership in &led {
        let cursors = leadership.state();
        let places = cursors.groups.all().flat_map(|(_, group)| group.commits.keys());
        logs.extend(places.map(|&(topic, partition)| GroupId { topic, partition }));
    }
    let kept = if logs.is_empty() { BTreeMap::new() } else { kept(broker, logs).await };
    let (lag_name, lag_help) =
        ("group_lag_events", "Events beyond the commits of a consumer group that this node coordinates");
    let (members_name, members_help) =
        ("group_members", "Members of a consumer or share group that this node coordinates");
    out.gauge(lag_name, lag_help);
    out.gauge(members_name, members_help);
    let state = broker.control().state();
    for (tenant, name, entry) in state.consumer_groups.all() {
        let Some(leadership) = led.iter().find(|it| it.group().partition == entry.home) else { continue };
        let (cursors, tenant) = (leadership.state(), tenant_name(&state, tenant));
        let Some(group) = living(&cursors, entry.id) else { continue };
        let members = group.membership.members.len() as u64;
        out.gauge(members_name, members_help).with(&[("tenant", &tenant), ("group", name)], members);
        let mut lags = BTreeMap::new();
        for (&(topic, partition), committed) in &group.commits {
            let (total, kept) = (lags.entry(topic).or_insert(Some(0)), kept.get(&GroupId { topic, partition }));
            *total = total.zip(kept).map(|(total, kept)| total + lag(kept, committed.offset));
        }
        for (topic, lag) in lags.into_iter().filter_map(|(topic, lag)| state.topics.get(topic).zip(lag)) {
            out.gauge(lag_name, lag_help).with(&[("tenant", &tenant), ("topic", &topic.name), ("group", name)], lag);
        }
    }
    out
}
