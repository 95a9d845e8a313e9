//! Which tracks need what, so that no step has to look at them all and an idle one costs nothing.

use std::collections::BTreeSet;
use std::time::Duration;

use super::TrackId;
use super::track::Track;

/// What the index knows of one track. The default is a track that needs nothing.
#[derive(Clone, Copy, Default)]
pub(super) struct Summary {
    fillable: bool,
    hungry: bool,
    unwritten: bool,
    exhausted: bool,
    postponed: bool,
    busy: bool,
    deadline: Option<Duration>,
    open: u64,
    buffered_bytes: usize,
}

impl Summary {
    pub fn of(track: &Track, ordered: bool, backlog_limit: usize) -> Summary {
        Summary {
            fillable: track.can_fill(ordered, backlog_limit),
            hungry: track.wanted_read(ordered, backlog_limit).is_some(),
            unwritten: track.needs_write(),
            exhausted: track.spans.first_exhausted().is_some() && track.bury_at.is_none(),
            postponed: track.bury_at.is_some(),
            busy: !track.is_quiet(),
            deadline: track.deadline(),
            open: track.spans.open(),
            buffered_bytes: track.ahead.bytes() + track.again.bytes(),
        }
    }
}

#[derive(Default)]
pub(super) struct Index {
    pub fillable: BTreeSet<TrackId>,
    pub hungry: BTreeSet<TrackId>,
    pub unwritten: BTreeSet<TrackId>,
    pub exhausted: BTreeSet<TrackId>,
    /// Their last burial failed, and they wait to try again.
    pub postponed: BTreeSet<TrackId>,
    pub busy: BTreeSet<TrackId>,
    pub buffering: BTreeSet<TrackId>,
    pub deadlines: BTreeSet<(Duration, TrackId)>,
    pub open: u64,
    pub buffered_bytes: usize,
}

impl Index {
    pub fn replace(&mut self, id: TrackId, old: Summary, new: Summary) {
        for (set, was, is) in [
            (&mut self.fillable, old.fillable, new.fillable),
            (&mut self.hungry, old.hungry, new.hungry),
            (&mut self.unwritten, old.unwritten, new.unwritten),
            (&mut self.exhausted, old.exhausted, new.exhausted),
            (&mut self.postponed, old.postponed, new.postponed),
            (&mut self.busy, old.busy, new.busy),
            (&mut self.buffering, old.buffered_bytes > 0, new.buffered_bytes > 0),
        ] {
            if is && !was {
                set.insert(id);
            } else if was && !is {
                set.remove(&id);
            }
        }
        if old.deadline != new.deadline {
            if let Some(at) = old.deadline {
                self.deadlines.remove(&(at, id));
            }
            self.deadlines.extend(new.deadline.map(|at| (at, id)));
        }
        self.open = self.open - old.open + new.open;
        self.buffered_bytes = self.buffered_bytes - old.buffered_bytes + new.buffered_bytes;
    }
}
