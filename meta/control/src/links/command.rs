//! The changes that links take, at the cluster that receives and at the source.

use serde::{Deserialize, Serialize};
use weirline_record::{TenantId, TopicId};

use super::{History, LINKS_PER_TENANT, Link, LinkConfig, LinkId, Phase, Step, steps, subscriptions};
use crate::delivery::{ConfigChange, Role, wildcards};
use crate::{Outcome, Refusal, State, TenantRefusal};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum LinkCommand {
    /// Makes or replaces a link. One that has diverged tries again.
    Put {
        tenant: TenantId,
        name: String,
        config: LinkConfig,
    },
    /// Its mirrors stay as they are.
    Delete(LinkId),
    /// Makes its mirrors and their subscriptions this cluster's own.
    Promote(LinkId),
    /// The source keeps no more events for a promoted link, so its token is not needed.
    Release(LinkId),
    /// Begins a turn, and so ends the one before.
    Claim(LinkId),
    Step {
        link: LinkId,
        turn: u64,
        step: Box<Step>,
    },
    /// Stops the link of a mirror, if that still follows `history`.
    Diverge {
        mirror: TopicId,
        history: History,
        cause: String,
    },
    /// At the source: makes the subscription that keeps events for a link.
    Hold {
        topic: TopicId,
        name: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum LinkRefusal {
    #[error("there is no such link")]
    NoSuchLink,
    #[error("a tenant can have at most {LINKS_PER_TENANT} links")]
    TooMany,
    #[error("the link has been promoted; delete it to use its name again")]
    Promoted,
    #[error("the topic is a mirror, and only the link {0:?} changes it until that is promoted")]
    Mirror(String),
    #[error(
        "the subscription follows its source until the link {0:?} is promoted; to read the mirror now, make a \
         subscription of another name"
    )]
    Followed(String),
    #[error("the subscription keeps events for a link of another cluster, and can only be moved or deleted")]
    Hold,
    #[error("one of that name exists here, and is not this link's")]
    NameTaken,
    #[error(transparent)]
    Delivery(crate::delivery::Refusal),
    #[error(
        "the subscription reads a mirror, which holds its sinks; make another with the sink, which leaves mirrors out"
    )]
    SinkOverMirror,
}

impl From<LinkRefusal> for Refusal {
    fn from(refusal: LinkRefusal) -> Refusal {
        Refusal::Link(refusal)
    }
}

pub(crate) fn apply(state: &mut State, command: LinkCommand) -> Result<Outcome, Refusal> {
    if state.awaits_cursors() {
        return Err(if state.is_restoring() { Refusal::Restoring } else { Refusal::Outdated });
    }
    state.links.revision += 1;
    let revision = state.links.revision;
    match command {
        LinkCommand::Put { tenant, name, config } => return put(state, tenant, name, config),
        LinkCommand::Delete(id) => drop(state.links.by_id.remove(&id).ok_or(LinkRefusal::NoSuchLink)?),
        LinkCommand::Promote(id) => promote(state, id)?,
        LinkCommand::Release(id) => {
            let link = find(state, id)?;
            if let Phase::Promoted { released } = &mut link.phase {
                (*released, link.config.remote.token) = (true, None);
            }
        }
        LinkCommand::Claim(id) => {
            find(state, id)?.turn = revision;
            return Ok(Outcome::Link { turn: revision, created: false });
        }
        LinkCommand::Step { link, turn, step } => {
            let link = find(state, link)?.clone();
            if link.turn != turn || link.phase != Phase::Following {
                return Err(Refusal::Outdated);
            }
            return steps::apply(state, &link, *step);
        }
        LinkCommand::Diverge { mirror, history, cause } => {
            let mirror = state.links.mirror(mirror).filter(|it| it.history == history).ok_or(Refusal::Outdated)?;
            let (topic, link) = (mirror.topic, state.links.named(mirror.tenant, &mirror.link).map(|link| link.id));
            let link = find(state, link.ok_or(LinkRefusal::NoSuchLink)?)?;
            if link.phase == Phase::Following {
                (link.phase, link.may_adopt) = (Phase::Diverged { topic, cause }, false);
            }
        }
        LinkCommand::Hold { topic, name } => {
            return subscriptions::put(state, topic, name, ConfigChange::default(), Role::Hold).map(|_| Outcome::Done);
        }
    }
    Ok(Outcome::Done)
}

fn find(state: &mut State, id: LinkId) -> Result<&mut Link, Refusal> {
    Ok(state.links.by_id.get_mut(&id).ok_or(LinkRefusal::NoSuchLink)?)
}

fn put(state: &mut State, tenant: TenantId, name: String, config: LinkConfig) -> Result<Outcome, Refusal> {
    state.tenants.get(tenant).ok_or(Refusal::Tenant(TenantRefusal::NoSuchTenant))?;
    let turn = state.links.revision;
    if let Some(id) = state.links.named(tenant, &name).map(|link| link.id) {
        let link = find(state, id)?;
        if let Phase::Promoted { .. } = link.phase {
            return Err(LinkRefusal::Promoted.into());
        }
        link.may_adopt = true;
        (link.config, link.phase, link.turn) = (config, Phase::Following, turn);
        return Ok(Outcome::Link { turn, created: false });
    }
    if state.links.all().filter(|link| link.tenant == tenant).count() >= LINKS_PER_TENANT {
        return Err(LinkRefusal::TooMany.into());
    }
    let id = LinkId(turn);
    let link =
        Link { id, tenant, name, config, phase: Phase::Following, turn, synced_ms: None, may_adopt: true, held: false };
    state.links.by_id.insert(id, link);
    Ok(Outcome::Link { turn, created: true })
}

fn promote(state: &mut State, id: LinkId) -> Result<(), Refusal> {
    let link = find(state, id)?;
    if let Phase::Promoted { .. } = link.phase {
        return Err(LinkRefusal::Promoted.into());
    }
    link.phase = Phase::Promoted { released: false };
    let link = link.clone();
    for topic in Vec::from_iter(state.links.mirrors_of(&link).map(|(topic, _)| topic)) {
        state.links.mirrors.remove(&topic);
        for id in Vec::from_iter(state.delivery.of_topic(topic).map(|subscription| subscription.id)) {
            state.delivery.edit(id).into_iter().for_each(|subscription| subscription.take_over());
        }
    }
    for (id, is_copy) in Vec::from_iter(state.delivery.wildcards(link.tenant).map(|it| (it.id, link.keeps(state, it))))
    {
        state.delivery.edit(id).into_iter().filter(|_| is_copy).for_each(|subscription| subscription.take_over());
        wildcards::complete(&mut state.delivery, id, &state.topics, &state.links);
    }
    Ok(())
}
