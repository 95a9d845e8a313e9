//! From a group's name to the group: its entry in the control state, the core that coordinates it, and its copy here.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use serde_json::json;
use weirline_broker::service::cursors::{ConsumerGroupId, Leadership, Query};
use weirline_broker::service::{GroupId, Retry};
use weirline_broker::{Action, Broker, Context, Problem, Rule};
use weirline_control::{Command, DEFAULT_REPLICAS, GroupCommand, GroupEntry, placement};
use weirline_record::{Address, PartitionId, TenantId};

use crate::checks::check_group_name;
use crate::loaded::Loaded;
use crate::{GroupError, Phase};

/// How long a request waits for an election, rather than send its client round.
const ELECTION_PATIENCE: Duration = Duration::from_secs(2);
const ELECTION_POLL: Duration = Duration::from_millis(20);
/// How often a request starts over because its group was deleted under it.
const ATTEMPTS: usize = 3;

pub(crate) struct Coordinator {
    pub broker: Broker,
    loaded: RefCell<BTreeMap<ConsumerGroupId, Rc<Loaded>>>,
}

/// What a request does about a group that does not exist.
#[derive(Clone, Copy)]
pub(crate) enum IfMissing {
    Create,
    /// Its member is not known either.
    NoMember,
    NoGroup,
}

impl Coordinator {
    pub fn new(broker: &Broker) -> Coordinator {
        Coordinator { broker: broker.clone(), loaded: RefCell::default() }
    }

    pub async fn admit(&self, context: &Context, name: &str, action: Action) -> Result<(), GroupError> {
        check_group_name(name)?;
        self.broker.access().permit(context, Rule::InGroup(action, name))?;
        Ok(self.broker.control().serving().await?)
    }

    pub fn named(&self, tenant: TenantId, name: &str) -> Option<GroupEntry> {
        self.broker.control().state().consumer_groups.named(tenant, name)
    }

    /// `None` if there is no such cursor group.
    pub fn cursor_group(&self, home: PartitionId) -> Option<GroupId> {
        let state = self.broker.control().state();
        state.topics.cursors().filter(|topic| home.0 < topic.partition_count()).map(|topic| topic.group(home))
    }

    /// Where a group lives, or would if it were made now.
    fn home_of(&self, tenant: TenantId, name: &str) -> PartitionId {
        let count = self.broker.control().state().topics.cursors().map_or(0, |topic| topic.partition_count());
        let hashed = xxhash_rust::xxh3::xxh3_64_with_seed(name.as_bytes(), tenant.0) % u64::from(count.max(1));
        self.named(tenant, name).map_or(PartitionId(hashed as u32), |entry| entry.home)
    }

    /// It makes no group. Before the cluster has any cursor group, any core will do to make the first.
    pub async fn find(&self, tenant: TenantId, name: &str) -> Result<Address, GroupError> {
        let control = self.broker.control();
        let leader = || match self.cursor_group(self.home_of(tenant, name)) {
            Some(home) => self.broker.logs().leading_core(home).filter(|core| control.state().is_live(core.node)),
            None => Some(control.address()),
        };
        self.await_election(leader).await.ok_or_else(|| Problem::unavailable("the group has no coordinator now").into())
    }

    async fn await_election<T>(&self, look: impl Fn() -> Option<T>) -> Option<T> {
        let runtime = self.broker.runtime();
        let deadline = runtime.now() + ELECTION_PATIENCE;
        loop {
            match look() {
                None if runtime.now() < deadline => runtime.sleep(ELECTION_POLL).await,
                found => return found,
            }
        }
    }

    pub async fn lead(&self, home: PartitionId) -> Result<Leadership, GroupError> {
        let group = self.cursor_group(home).ok_or(GroupError::NotCoordinator)?;
        let outcome = || match Leadership::of(self.broker.cursor_host(), group) {
            None if self.broker.logs().leading_core(group).is_none_or(|it| it == self.broker.control().address()) => {
                None
            }
            known => Some(known),
        };
        self.await_election(outcome).await.flatten().ok_or(GroupError::NotCoordinator)
    }

    /// The group, at its coordinator. The caller must use it before it awaits anything.
    pub async fn open(
        self: &Rc<Self>,
        context: &Context,
        name: &str,
        missing: IfMissing,
    ) -> Result<Rc<Loaded>, GroupError> {
        let (tenant, control) = (context.tenant(), self.broker.control());
        for _ in 0..ATTEMPTS {
            let entry = self.entry(context, name, missing).await?;
            let leadership = self.lead(entry.home).await?;
            let is_written = leadership.state().groups.get(entry.id).is_some_and(|group| group.revision > 0);
            if !is_written && !self.has_loaded(entry.id) {
                // It is new, or else deleted and forgotten, which this core may not have heard.
                control.catch_up().await?;
            }
            if !leadership.lasts() || self.named(tenant, name) != Some(entry) {
                continue;
            }
            let loaded = self.load(leadership, (tenant, name), entry.id);
            if loaded.look(|group| group.roster.header.phase != Phase::Dead) {
                return Ok(loaded);
            }
            self.unregister(&self.broker.access().context_for(tenant, "groups"), name, &loaded).await?;
        }
        Err(GroupError::NotCoordinator)
    }

    async fn entry(&self, context: &Context, name: &str, missing: IfMissing) -> Result<GroupEntry, GroupError> {
        let (tenant, control) = (context.tenant(), self.broker.control());
        if self.named(tenant, name).is_none() {
            control.catch_up().await?;
        }
        match (self.named(tenant, name), missing) {
            (Some(entry), _) => return Ok(entry),
            (None, IfMissing::NoMember) => return Err(GroupError::UnknownMember),
            (None, IfMissing::NoGroup) => return Err(GroupError::NotFound),
            (None, IfMissing::Create) => {}
        }
        let nodes = placement::for_new_topic(&control.state(), 1, DEFAULT_REPLICAS).swap_remove(0);
        let command = GroupCommand::Create { tenant, name: name.to_owned(), home: self.home_of(tenant, name), nodes };
        let record = self.broker.access().audit.record_of(context, "group.created", name, json!({}));
        let proposed = control.propose(Command::ConsumerGroup(command).audited(record)).await;
        if proposed.is_err() {
            // Another member may have made it first.
            control.catch_up().await?;
        }
        self.named(tenant, name).ok_or_else(|| proposed.err().map_or(GroupError::NotCoordinator, GroupError::from))
    }

    /// Frees the name of a group that has been marked as dead.
    pub async fn unregister(&self, context: &Context, name: &str, loaded: &Loaded) -> Result<(), GroupError> {
        loaded.durable().await?;
        let (tenant, id, control) = (context.tenant(), loaded.id, self.broker.control());
        let command = Command::ConsumerGroup(GroupCommand::Delete { tenant, name: name.to_owned(), id });
        let entry = command.audited(self.broker.access().audit.record_of(context, "group.deleted", name, json!({})));
        let Err(problem) = control.propose_with(entry, Retry::Always).await else { return Ok(()) };
        control.catch_up().await?;
        if self.named(tenant, name).is_some_and(|entry| entry.id == id) { Err(problem.into()) } else { Ok(()) }
    }

    pub fn has_loaded(&self, id: ConsumerGroupId) -> bool {
        self.in_memory(id).is_some()
    }

    fn in_memory(&self, id: ConsumerGroupId) -> Option<Rc<Loaded>> {
        self.loaded.borrow().get(&id).filter(|loaded| loaded.is_open()).cloned()
    }

    pub fn load(self: &Rc<Self>, leadership: Leadership, name: (TenantId, &str), id: ConsumerGroupId) -> Rc<Loaded> {
        self.in_memory(id).unwrap_or_else(|| {
            let loaded = Rc::new(Loaded::new(&self.broker, leadership, name, id));
            self.loaded.borrow_mut().insert(id, loaded.clone());
            let (coordinator, running) = (self.clone(), loaded.clone());
            self.broker.runtime().spawn(async move {
                running.run(&coordinator.broker).await;
                let mut all = coordinator.loaded.borrow_mut();
                if all.get(&id).is_some_and(|current| Rc::ptr_eq(current, &running)) {
                    all.remove(&id);
                }
            });
            loaded
        })
    }

    /// Asks the group's cursor group, from any core. The answer covers all that was confirmed before the call.
    pub async fn ask<T, Q>(
        &self,
        tenant: TenantId,
        name: &str,
        query: impl Fn(ConsumerGroupId) -> Q,
    ) -> Result<Option<T>, Problem>
    where
        Q: Query<Answer = Option<T>>,
    {
        let ask = async || {
            let found = self.named(tenant, name).and_then(|entry| Some((self.cursor_group(entry.home)?, entry.id)));
            let Some((home, id)) = found else { return Ok(None) };
            self.broker.cursor_groups().ask(home, query(id)).await
        };
        if let Some(answer) = ask().await? {
            return Ok(Some(answer));
        }
        // The name may stand for a group that this core has not heard of.
        self.broker.control().catch_up().await?;
        ask().await
    }
}
