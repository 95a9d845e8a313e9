//! One group, whichever protocol it speaks: who may enter it, and who may commit.

use std::time::Duration;

use weirline_broker::GroupSettings;

use crate::assigned::Assigned;
use crate::classic::{self, Classic};
use crate::roster::{Roster, millis};
use crate::{GroupError, Identity, Kind, Membership, Phase};

pub(crate) struct Group {
    pub roster: Roster,
    pub classic: Classic,
    pub assigned: Assigned,
}

impl Group {
    pub fn load(membership: Membership, settings: GroupSettings, now: Duration) -> Group {
        let roster = Roster::load(membership, now);
        let classic = Classic::load(&roster, millis(settings.initial_delay_ms), now);
        Group { assigned: Assigned::load(&roster, settings.session_timeout_ms, now), classic, roster }
    }

    /// Does what is due, and says when there is more.
    pub fn tick(&mut self, now: Duration) -> Option<Duration> {
        let Group { roster, classic, assigned } = self;
        [classic.tick(roster, now), assigned.tick(roster, now), roster.next_session_end()].into_iter().flatten().min()
    }

    /// Whether nobody is in it or on the way in.
    pub fn is_vacant(&self) -> bool {
        self.roster.is_empty() && !self.classic.has_promises()
    }

    /// An empty group may change between the classic and the `consumer` protocol, and keeps its commits.
    pub fn check_kind(&self, kind: Kind, has_commits: bool) -> Result<(), GroupError> {
        let header = &self.roster.header;
        let may_change = if kind == Kind::Share { !has_commits } else { header.shared_topics.is_empty() };
        if header.kind == kind || (self.roster.is_empty() && may_change) {
            return Ok(());
        }
        Err(GroupError::OtherKind(header.kind))
    }

    /// Only a member of the current generation commits, unless the group is empty and the caller claims to be none.
    pub fn check_commit(&mut self, who: &Identity, generation: i32, now: Duration) -> Result<(), GroupError> {
        let roster = &mut self.roster;
        match roster.header.kind {
            Kind::Share => Err(GroupError::OtherKind(Kind::Share)),
            _ if generation < 0 && roster.is_empty() => Ok(()),
            Kind::Classic => {
                classic::hear(roster, who, generation, now)?;
                // Until the leader has spoken, nobody knows what is its own in this generation.
                let is_assigned = roster.header.phase != Phase::CompletingRebalance;
                if is_assigned { Ok(()) } else { Err(GroupError::RebalanceInProgress) }
            }
            Kind::Consumer => {
                let epoch = roster.identify(Kind::Consumer, who)?.assigned.epoch;
                if epoch == generation && epoch > 0 { Ok(()) } else { Err(GroupError::StaleEpoch) }
            }
        }
    }
}
