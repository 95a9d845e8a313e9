//! Which tracks need what, so that no step has to look at them all and an idle one costs nothing.

use std::collections::BTreeSet;
use std::time::Duration;

use super::TrackId;
use super::outlook::Outlook;

/// What the index knows of one track. The default is a track that needs nothing.
#[derive(Clone, Copy, Default)]
pub(super) struct Summary {
    fillable: bool,
    pending: bool,
    suspect: Option<(bool, u64)>,
    suspecting: bool,
    unsettled: bool,
    hungry: bool,
    unwritten: bool,
    exhausted: bool,
    busy: bool,
    deadline: Option<Duration>,
    open: u64,
    buffered_bytes: usize,
}

impl Summary {
    pub fn of(outlook: &Outlook) -> Summary {
        let track = outlook.track;
        Summary {
            fillable: outlook.next_source().is_some(),
            pending: outlook.is_pending(),
            suspect: outlook.next_suspect().map(|(suspicion, _)| suspicion.rank()),
            suspecting: track.spans.has_suspects(),
            unsettled: !track.spans.map().is_empty(),
            hungry: outlook.wanted_read().is_some(),
            unwritten: track.needs_write(),
            exhausted: track.spans.first_exhausted().is_some() && track.letter_at.is_none(),
            busy: !track.is_quiet(),
            deadline: track.deadline(),
            open: track.spans.open(),
            buffered_bytes: track.supply.bytes(),
        }
    }
}

#[derive(Default)]
pub(super) struct Index {
    pub fillable: BTreeSet<TrackId>,
    /// They have retries or fresh events, which may need a read first.
    pub pending: BTreeSet<TrackId>,
    /// By the rank of their first due suspect.
    pub suspects: BTreeSet<((bool, u64), TrackId)>,
    /// They have suspects, due or not.
    pub suspecting: BTreeSet<TrackId>,
    /// They have looked at events that are not settled.
    pub unsettled: BTreeSet<TrackId>,
    pub hungry: BTreeSet<TrackId>,
    pub unwritten: BTreeSet<TrackId>,
    pub exhausted: BTreeSet<TrackId>,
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
            (&mut self.pending, old.pending, new.pending),
            (&mut self.suspecting, old.suspecting, new.suspecting),
            (&mut self.unsettled, old.unsettled, new.unsettled),
            (&mut self.hungry, old.hungry, new.hungry),
            (&mut self.unwritten, old.unwritten, new.unwritten),
            (&mut self.exhausted, old.exhausted, new.exhausted),
            (&mut self.busy, old.busy, new.busy),
            (&mut self.buffering, old.buffered_bytes > 0, new.buffered_bytes > 0),
        ] {
            if is && !was {
                set.insert(id);
            } else if was && !is {
                set.remove(&id);
            }
        }
        rekey(&mut self.deadlines, id, old.deadline, new.deadline);
        rekey(&mut self.suspects, id, old.suspect, new.suspect);
        self.open = self.open - old.open + new.open;
        self.buffered_bytes = self.buffered_bytes - old.buffered_bytes + new.buffered_bytes;
    }
}

fn rekey<K: Copy + Ord>(set: &mut BTreeSet<(K, TrackId)>, id: TrackId, old: Option<K>, new: Option<K>) {
    if old != new {
        if let Some(key) = old {
            set.remove(&(key, id));
        }
        set.extend(new.map(|key| (key, id)));
    }
}
