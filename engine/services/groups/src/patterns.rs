//! The topics that a group's regular expressions match. Each pattern meets each topic once.

use std::collections::{BTreeMap, BTreeSet};

use regex_lite::{Regex, RegexBuilder};
use weirline_control::State;
use weirline_record::{TenantId, TopicId};

use crate::GroupError;
use crate::limits::PATTERN_BYTES;

/// With the length of a topic's name, this bounds the time of a match.
const COMPILED_BYTES: usize = 32 << 10;
const REMEMBERED: usize = 16;

struct Pattern {
    regex: Regex,
    matched: BTreeSet<TopicId>,
    /// It has met the topics up to this one.
    seen: TopicId,
}

#[derive(Default)]
pub(crate) struct Patterns(BTreeMap<String, Pattern>);

pub(crate) fn compile(text: &str) -> Result<Regex, GroupError> {
    if text.len() > PATTERN_BYTES {
        return Err(GroupError::InvalidPattern(format!("it has more than {PATTERN_BYTES} bytes")));
    }
    let build = |text: &str| RegexBuilder::new(text).size_limit(COMPILED_BYTES).build();
    // By itself first, so that a stray bracket cannot close the one around it.
    let whole = build(text).and_then(|_| build(&format!("^(?:{text})$")));
    whole.map_err(|error| GroupError::InvalidPattern(error.to_string()))
}

impl Patterns {
    /// Some may have been deleted since.
    pub fn matches(&mut self, text: &str, state: &State, tenant: TenantId) -> Result<&BTreeSet<TopicId>, GroupError> {
        if !self.0.contains_key(text) {
            if self.0.len() >= REMEMBERED {
                self.0.pop_first();
            }
            self.0
                .insert(text.to_owned(), Pattern { regex: compile(text)?, matched: BTreeSet::new(), seen: TopicId(0) });
        }
        let Pattern { regex, matched, seen } = self.0.get_mut(text).expect("it was just put in");
        if *seen < state.topics.last_id() {
            matched.retain(|&topic| state.topics.get(topic).is_some());
            let new = state.topics.of_tenant(tenant).filter(|topic| topic.id > *seen);
            matched.extend(new.filter(|topic| regex.is_match(&topic.name)).map(|topic| topic.id));
            *seen = state.topics.last_id();
        }
        Ok(matched)
    }
}
