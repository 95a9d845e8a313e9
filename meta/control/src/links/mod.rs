//! Links to other clusters, and the topics that they mirror here.
//!
//! A mirror is written only by its link, until that is promoted. It names its link, and outlives it: a new link of that
//! name takes it up again.

mod command;
mod guard;
mod steps;
mod subscriptions;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weirline_record::{Offset, TenantId, TopicId};
use weirline_replica::GroupId;

pub(crate) use self::command::apply;
pub use self::command::{LinkCommand, LinkRefusal};
pub use self::guard::check_own;
pub(crate) use self::guard::{check, note_outcome};
pub use self::steps::{Step, TopicCopy, followed_settings};
pub use self::subscriptions::{Over, SubscriberCopy, SubscriptionCopy, may_follow};
use crate::delivery::{Role, Subscription};
use crate::{Refusal, Restore, State, TokenId};

pub const LINKS_PER_TENANT: usize = 64;
/// Begins the name of each subscription that keeps events for another cluster's link.
pub const HOLD_PREFIX: &str = "link.";

/// Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LinkId(pub u64);

/// How the source is reached.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Remote {
    /// The base URLs of some of its nodes.
    pub servers: Vec<String>,
    pub token: Option<String>,
    /// In PEM.
    pub ca: Option<String>,
    /// The tenant that the source's admin token acts in.
    pub tenant: Option<String>,
}

impl std::fmt::Debug for Remote {
    /// Leaves the token out, so that it cannot reach a log.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Remote").field("servers", &self.servers).finish_non_exhaustive()
    }
}

/// What a link's owner chooses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkConfig {
    pub remote: Remote,
    /// A pattern, as in a grant.
    pub topics: String,
    /// The token that gave it. The link stops when that is revoked.
    pub owner: Option<TokenId>,
    pub by_operator: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    Following,
    /// Until the link is given again, or that mirror is deleted.
    Diverged {
        topic: TopicId,
        cause: String,
    },
    /// `released` once the source has been told to keep no more events for it.
    Promoted {
        released: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    pub id: LinkId,
    pub tenant: TenantId,
    pub name: String,
    pub config: LinkConfig,
    pub phase: Phase,
    /// Of the core that may change its mirrors. No two claims have the same, and a later one has a higher.
    pub turn: u64,
    /// A time at which it had all of the source's events. It is noted seldom.
    pub synced_ms: Option<u64>,
    /// It has just been given. So it goes on with another history or topic, if that has all the mirror's events.
    pub may_adopt: bool,
    /// A restore brought it, and has not been resumed.
    pub held: bool,
}

impl Link {
    /// Whether `subscription` is its copy of one of the source's.
    pub fn keeps(&self, state: &State, subscription: &Subscription) -> bool {
        matches!(subscription.role, Role::Followed(_))
            && state.links.mover_of(subscription) == Some(self.name.as_str())
            && subscription.scope(&state.topics).is_some_and(|(tenant, _)| tenant == self.tenant)
    }
}

/// Whose past a cluster's topic ids and offsets refer to. A restore begins another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct History {
    pub cluster: u64,
    pub backup: Option<u64>,
}

impl History {
    pub fn of(state: &State) -> History {
        let backup = state.restore.map(|(Restore::UnderWay(backup) | Restore::Done(backup))| backup);
        History { cluster: state.cluster.as_ref().map_or(0, |cluster| cluster.id), backup }
    }
}

/// A topic, or an internal one that goes with it, whose logs are copies.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mirror {
    pub tenant: TenantId,
    pub link: String,
    /// The mirrored topic of events: itself, unless it is internal. The dead letters of a subscription over many
    /// topics have the id that no topic has.
    pub topic: TopicId,
    /// Its id in `history`.
    pub source: TopicId,
    pub history: History,
    /// Where each partition starts at the source.
    pub starts: Vec<Offset>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Links {
    by_id: BTreeMap<LinkId, Link>,
    mirrors: BTreeMap<TopicId, Mirror>,
    /// Rises with each change. Ids and turns are taken from it.
    revision: u64,
}

impl Links {
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn all(&self) -> impl Iterator<Item = &Link> {
        self.by_id.values()
    }

    pub fn get(&self, id: LinkId) -> Option<&Link> {
        self.by_id.get(&id)
    }

    pub fn named(&self, tenant: TenantId, name: &str) -> Option<&Link> {
        self.all().find(|link| link.tenant == tenant && link.name == name)
    }

    pub fn mirror(&self, topic: TopicId) -> Option<&Mirror> {
        self.mirrors.get(&topic)
    }

    pub fn is_mirror(&self, topic: TopicId) -> bool {
        self.mirrors.contains_key(&topic)
    }

    /// With the internal ones.
    pub fn mirrors_of<'a>(&'a self, link: &'a Link) -> impl Iterator<Item = (TopicId, &'a Mirror)> {
        let mirrors = self.mirrors.iter().map(|(&topic, mirror)| (topic, mirror));
        mirrors.filter(|(_, mirror)| mirror.tenant == link.tenant && mirror.link == link.name)
    }

    /// The name of the link, here or elsewhere, that moves a subscription's cursors.
    pub fn mover_of<'a>(&'a self, subscription: &'a Subscription) -> Option<&'a str> {
        match subscription.role {
            Role::Own => None,
            Role::Followed(_) => match &subscription.wildcard {
                Some(wildcard) => wildcard.copied.as_ref().map(|(link, _)| link.as_str()),
                None => self.mirror(subscription.topic).map(|mirror| mirror.link.as_str()),
            },
            Role::Hold => {
                let name = subscription.name.strip_prefix(HOLD_PREFIX).unwrap_or(&subscription.name);
                Some(name.rsplit_once('.').map_or(name, |(link, _)| link))
            }
        }
    }

    /// Refuses a change of a mirror that does not come from its link.
    pub fn check_writable(&self, topic: TopicId) -> Result<(), Refusal> {
        self.mirror(topic).map_or(Ok(()), |mirror| Err(LinkRefusal::Mirror(mirror.link.clone()).into()))
    }

    /// A mirror deletes nothing that its source still has, since a cursor there may yet be moved to it.
    pub fn kept_from(&self, log: GroupId) -> Option<Offset> {
        Some(self.mirror(log.topic)?.starts.get(log.partition.0 as usize).copied().unwrap_or_default())
    }

    pub(crate) fn drop_topic(&mut self, topic: TopicId) {
        if self.mirrors.remove(&topic).is_some() {
            self.revision += 1;
            for link in self.by_id.values_mut() {
                if matches!(link.phase, Phase::Diverged { topic: diverged, .. } if diverged == topic) {
                    link.phase = Phase::Following;
                }
            }
        }
    }

    pub(crate) fn drop_tenant(&mut self, tenant: TenantId) {
        self.revision += 1;
        self.by_id.retain(|_, link| link.tenant != tenant);
    }

    /// Holds every link that there is now, or lets them all go.
    pub(crate) fn hold(&mut self, held: bool) {
        self.revision += 1;
        self.by_id.values_mut().for_each(|link| link.held = held);
    }
}
