//! The promises about webhooks, judged by what their receivers saw.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::log::Places;
use super::{Breach, Findings, History, Letter};

/// A subscription with a webhook.
#[derive(Clone, Debug, Default, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Sink {
    pub topic: usize,
    /// An event type that its filter keeps out.
    pub without: Option<String>,
    pub max_attempts: u32,
    /// With other retries, every failure counts.
    pub has_default_retries: bool,
    /// In the order in which they began.
    pub posts: Vec<Post>,
    /// It has settled all that the last scans found. The next two fields are of that moment.
    pub drained: bool,
    pub letters: Vec<Letter>,
    pub dropped: u64,
}

/// A request that reached the receiver.
#[derive(Clone, Debug, Hash, Serialize, Deserialize)]
pub struct Post {
    /// Its `webhook-id`, which tells two stored copies of an event apart.
    pub message: String,
    pub event: usize,
    pub attempt: u32,
    pub began: Duration,
    pub reply: Reply,
    /// How many later requests reached the receiver before it answered this one.
    pub overtaken_by: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Reply {
    Accepted,
    /// An answer that counts against the event.
    Refused,
    /// 429, 502 to 504, or no answer.
    Unavailable,
}

pub(super) fn check(history: &History, places: &Places, findings: &mut Findings) {
    for sink in &history.sinks {
        let wants = |event: usize| history.events.get(event).map(|it| &it.event_type) != sink.without.as_ref();
        if let Some(post) = sink.posts.iter().find(|post| !wants(post.event)) {
            findings.add(Breach::DeliveredAgainstFilter, format_args!("a sink got {post:?}"));
        }
        if let Some(letter) = sink.letters.iter().find(|letter| letter.attempts < sink.max_attempts) {
            findings.add(Breach::EarlyDeadLetter, format_args!("a sink lists {letter:?}"));
        }
        if sink.drained {
            let scanned = places.iter().filter(|&(place, &event)| {
                place.topic == sink.topic
                    && place.offset < history.scanned_end(place.topic, place.partition)
                    && wants(event)
            });
            check_completeness(history, sink, scanned.map(|(_, &event)| event), findings);
        }
        if sink.has_default_retries {
            check_blame(sink, findings);
        }
    }
}

/// Each stored copy of an event was accepted, or is a dead letter.
fn check_completeness(history: &History, sink: &Sink, stored: impl Iterator<Item = usize>, findings: &mut Findings) {
    let accepted = sink.posts.iter().filter(|post| post.reply == Reply::Accepted);
    let accepted: BTreeSet<_> = accepted.map(|post| (post.event, &post.message)).collect();
    let mut settled: BTreeMap<usize, u32> = BTreeMap::new();
    let dead = sink.letters.iter().map(|letter| letter.found.event);
    accepted.iter().map(|&(event, _)| event).chain(dead).for_each(|event| *settled.entry(event).or_default() += 1);
    let mut excused = if history.topics[sink.topic].drops_oldest { sink.dropped } else { 0 };
    for event in stored {
        match settled.get_mut(&event) {
            Some(copies @ 1..) => *copies -= 1,
            _ if excused > 0 => excused -= 1,
            _ => findings.add(Breach::NeitherSettledNorDead, format_args!("no sink accepted event {event}")),
        }
    }
}

/// No more attempts were counted against an event than it had failures that may be its own.
fn check_blame(sink: &Sink, findings: &mut Findings) {
    let mut own_failures: BTreeMap<usize, u32> = BTreeMap::new();
    // Whether each event that has met an unavailable receiver has since seen another accepted.
    let mut stands_out: BTreeMap<usize, bool> = BTreeMap::new();
    let mut blame = |event, counted: u32, own: u32| {
        if counted > own {
            let detail = format_args!("a sink counted {counted} attempts of event {event}, which had {own} failures");
            findings.add(Breach::BystanderBlamed, detail);
        }
    };
    let accepted = sink.posts.iter().enumerate().filter(|(_, post)| post.reply == Reply::Accepted);
    let after_an_acceptance = BTreeSet::from_iter(accepted.map(|(at, post)| at + 1 + post.overtaken_by));
    for (at, post) in sink.posts.iter().enumerate() {
        if after_an_acceptance.contains(&at) {
            stands_out.values_mut().for_each(|stands_out| *stands_out = true);
        }
        let own = own_failures.entry(post.event).or_default();
        blame(post.event, post.attempt - 1, *own);
        match post.reply {
            // If it comes again, its ack was lost, and the delivery may have timed out.
            Reply::Accepted => {
                *own += 1;
                stands_out.values_mut().for_each(|stands_out| *stands_out = true);
            }
            Reply::Refused => *own += 1,
            Reply::Unavailable => *own += u32::from(*stands_out.entry(post.event).or_default()),
        }
    }
    for Letter { found, attempts, .. } in &sink.letters {
        blame(found.event, *attempts, own_failures.get(&found.event).copied().unwrap_or(0));
    }
}
