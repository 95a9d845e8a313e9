//! What a leader needs of each event of a batch. It is gathered in the walk that checks them, so there is no second.

use weirline_control::Topic;
use weirline_record::{Attributes, Batch};

use crate::correlation::note_flow;
use crate::dedup::{Dedup, Key};
use crate::growth::Routed;

/// Where a batch comes from, as far as scheduling goes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Origin {
    #[default]
    Publish,
    /// A producer that cannot be told that an event is scheduled.
    Immediate,
    Release {
        token: u64,
        is_unfinished: bool,
    },
}

/// The default has noted nothing, and leaves it to the leader to walk the batch.
#[derive(Default)]
pub struct Notes {
    identities: Option<Vec<Key>>,
    pub(crate) flows: Option<Vec<u32>>,
    pub(crate) origin: Origin,
    pub(crate) routed: Routed,
}

impl Notes {
    /// For a batch whose events are each [noted](Notes::note), in order.
    pub fn new(topic: &Topic) -> Notes {
        Notes {
            identities: (topic.settings.dedup_window_ms > 0).then(Vec::new),
            flows: Some(Vec::new()),
            ..Notes::default()
        }
    }

    pub(crate) fn of(origin: Origin) -> Notes {
        let is_late = matches!(origin, Origin::Release { is_unfinished: true, .. });
        Notes { origin, routed: if is_late { Routed::Late } else { Routed::Trusted }, ..Notes::default() }
    }

    /// For a batch whose events have been found to be due, and are stored whatever the clock says next.
    pub fn immediate(self) -> Notes {
        Notes { origin: Origin::Immediate, ..self }
    }

    /// For a part of the batch.
    pub(crate) fn for_other_events(self) -> Notes {
        Notes { identities: None, flows: None, ..self }
    }

    /// Says whether each event was at home in its partition, going by `topic`. The leader looks again if one was not.
    pub fn note_routing(&mut self, topic: &Topic, is_at_home: bool) {
        self.routed = if is_at_home { Routed::Checked(topic.routing().number) } else { Routed::Doubted };
    }

    #[inline]
    pub fn note(&mut self, event: Attributes<'_>) {
        if let Some(identities) = &mut self.identities {
            identities.push(Key::identity_of(event));
        }
        if let Some(flows) = &mut self.flows {
            note_flow(flows, event);
        }
    }

    /// What the dedup window is asked for.
    pub(crate) fn keys(&mut self, batch: &Batch, dedup: Dedup) -> Vec<Key> {
        self.identities.take().filter(|_| dedup == Dedup::Identity).unwrap_or_else(|| Key::all_of(batch, dedup))
    }
}
