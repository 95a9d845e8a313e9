//! Listing, describing and deleting groups.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use weirline_broker::{Action, Code, Context, Rule};
use weirline_record::TopicId;

use crate::coordinator::{Coordinator, IfMissing};
use crate::describe::Describe;
use crate::grants::{Rights, kept_topics, living};
use crate::{GroupError, Kind, Membership, Phase, assignors, shares};

#[derive(Clone)]
pub struct Directory(pub(crate) Rc<Coordinator>);

#[derive(Clone, Debug)]
pub struct Listed {
    pub name: String,
    pub kind: Kind,
    pub phase: Phase,
    pub protocol_type: String,
}

#[derive(Clone, Debug)]
pub struct Description {
    /// A member of a share group owns all that it subscribes to.
    pub membership: Membership,
    /// The names of the topics in the assignments, as far as they still exist.
    pub topics: BTreeMap<TopicId, String>,
}

impl Directory {
    /// The groups that this core coordinates and the caller may see. A client asks every core.
    pub async fn list(&self, context: &Context) -> Result<Vec<Listed>, GroupError> {
        let (broker, tenant) = (&self.0.broker, context.tenant());
        broker.access().permit(context, Rule::Admitted)?;
        broker.control().try_catch_up().await?;
        let homes: BTreeSet<_> =
            broker.control().state().consumer_groups.of_tenant(tenant).map(|it| it.1.home).collect();
        let mut listed = Vec::new();
        for home in homes {
            let leader = self.0.cursor_group(home).and_then(|group| broker.logs().leading_core(group));
            if leader.is_some_and(|core| core != broker.control().address()) {
                continue;
            }
            let leadership = self.0.lead(home).await?;
            let (state, cursors) = (broker.control().state(), leadership.state());
            for (name, entry) in state.consumer_groups.of_tenant(tenant).filter(|(_, entry)| entry.home == home) {
                let Some(group) = living(&cursors, entry.id) else { continue };
                let (rights, membership) = (self.rights(context, name, Action::Inspect), &group.membership);
                if context.may_in_group(Action::Inspect, name)
                    && rights.barrier(&state, membership.members.values(), &kept_topics(group)).is_none()
                {
                    let (kind, protocol_type) = (membership.header.kind, membership.header.protocol_type.clone());
                    listed.push(Listed { name: name.to_owned(), kind, phase: membership.phase(), protocol_type });
                }
            }
        }
        Ok(listed)
    }

    /// From any core.
    pub async fn describe(&self, context: &Context, name: &str) -> Result<Description, GroupError> {
        self.0.admit(context, name, Action::Inspect).await?;
        self.0.broker.control().try_catch_up().await?;
        let (mut membership, kept) = self.0.ask(context.tenant(), name, Describe).await?.ok_or(GroupError::NotFound)?;
        self.rights(context, name, Action::Inspect).check_reach(membership.members.values(), &kept)?;
        if membership.header.kind == Kind::Share {
            for member in membership.members.values_mut() {
                member.assigned.owned = assignors::partitions_of(&member.assigned.subscribed).collect();
            }
        }
        let state = self.0.broker.control().state();
        let assigned = membership.members.values().flat_map(|it| it.assigned.owned.iter().chain(&it.assigned.target));
        let ids: BTreeSet<_> = assigned.map(|&(topic, _)| topic).collect();
        let topics = ids.into_iter().filter_map(|id| Some((id, state.topics.get(id)?.name.clone()))).collect();
        Ok(Description { membership, topics })
    }

    /// Deletes an empty group with its commits, or a share group with its subscriptions.
    pub async fn delete(&self, context: &Context, name: &str) -> Result<(), GroupError> {
        self.0.admit(context, name, Action::Subscribe).await?;
        let (broker, rights) = (&self.0.broker, self.rights(context, name, Action::Subscribe));
        let mut loaded = self.0.open(context, name, IfMissing::NoGroup).await?;
        while !loaded.is_settled() && loaded.look(|group| group.roster.is_empty()) {
            // The grants are checked against what is stored.
            loaded.durable().await?;
            loaded = self.0.open(context, name, IfMissing::NoGroup).await?;
        }
        let shared = loaded.change(|group, stored| {
            rights.check_reach(group.roster.members().values(), &[])?;
            if !group.roster.is_empty() {
                return Err(GroupError::NotEmpty);
            }
            let state = broker.control().state();
            let mut kept = kept_topics(stored).into_iter().filter_map(|id| state.topics.get(id));
            kept.try_for_each(|topic| rights.check_unnamed(&topic.name))?;
            group.roster.header.phase = Phase::Dead;
            Ok(group.roster.header.shared_topics.clone())
        })?;
        self.0.unregister(context, name, &loaded).await?;
        for topic in shares::subscribed(broker, name, shared.into_iter()) {
            match broker.subscriptions().delete(context, &topic, name).await {
                Err(problem) if problem.code != Code::NotFound => return Err(problem.into()),
                _ => {}
            }
        }
        Ok(())
    }

    fn rights<'a>(&'a self, context: &'a Context, group: &'a str, action: Action) -> Rights<'a> {
        Rights { broker: &self.0.broker, context, group, action }
    }
}
