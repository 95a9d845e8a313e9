//! What a credential allows. A grant only ever allows: whatever no grant names is denied.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Permission {
    Publish,
    Consume,
    Manage,
    /// The part of `Manage` that is about subscriptions.
    Subscribe,
    /// For a link of another cluster: the events and subscriptions, with their sinks' secrets.
    Mirror,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    /// A topic's name, in which each `*` stands for any run of characters.
    #[schemars(pattern(r"^[A-Za-z0-9._*-]{1,200}$"))]
    pub topics: String,
    #[schemars(length(min = 1, max = 5))]
    pub actions: Vec<Permission>,
    /// If given, a published event's `type` must start with one of these.
    #[schemars(length(min = 1, max = 32), inner(length(min = 1, max = 200)))]
    pub type_prefixes: Option<Vec<String>>,
    /// If given, a published event's `source` must start with one of these.
    #[schemars(length(min = 1, max = 32), inner(length(min = 1, max = 200)))]
    pub source_prefixes: Option<Vec<String>>,
    /// A pattern like `topics`. If given, the grant consumes and manages these subscriptions, and not the topic itself.
    #[serde(default, with = "crate::codec::since_2")]
    #[schemars(with = "Option<String>", pattern(r"^[A-Za-z0-9._*-]{1,200}$"))]
    pub subscriptions: Option<String>,
}

pub(crate) fn fits(pattern: &str, name: &str) -> bool {
    let Some((head, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, tail) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = name.strip_prefix(head).and_then(|left| left.strip_suffix(tail));
    between
        .and_then(|between| middle.split('*').try_fold(between, |left, part| Some(left.split_once(part)?.1)))
        .is_some()
}

impl Grant {
    /// A grant that nothing limits but its topics.
    pub fn on(topics: &str, actions: Vec<Permission>) -> Grant {
        Grant { topics: topics.into(), actions, type_prefixes: None, source_prefixes: None, subscriptions: None }
    }

    pub fn names(&self, topic: &str) -> bool {
        fits(&self.topics, topic)
    }

    pub fn names_subscription(&self, name: &str) -> bool {
        self.subscriptions.as_ref().is_none_or(|pattern| fits(pattern, name))
    }

    pub fn limits_events(&self) -> bool {
        self.type_prefixes.is_some() || self.source_prefixes.is_some()
    }

    pub fn admits_event(&self, event_type: &str, source: &str) -> bool {
        let fits = |prefixes: &Option<Vec<String>>, text: &str| {
            prefixes.as_ref().is_none_or(|prefixes| prefixes.iter().any(|prefix| text.starts_with(prefix)))
        };
        fits(&self.type_prefixes, event_type) && fits(&self.source_prefixes, source)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn on(pattern: &str) -> Grant {
        Grant::on(pattern, Vec::new())
    }

    /// The definition, by backtracking.
    fn matches(pattern: &[u8], name: &[u8]) -> bool {
        match pattern.split_first() {
            None => name.is_empty(),
            Some((b'*', rest)) => (0..=name.len()).any(|skipped| matches(rest, &name[skipped..])),
            Some((byte, rest)) => name.first() == Some(byte) && matches(rest, &name[1..]),
        }
    }

    fn text(letters: &'static [u8]) -> impl Strategy<Value = String> {
        prop::collection::vec(prop::sample::select(letters), 0..7).prop_map(|bytes| String::from_utf8(bytes).unwrap())
    }

    proptest! {
        #[test]
        fn pattern_matches_as_its_definition_says(pattern in text(b"ab*"), name in text(b"ab")) {
            prop_assert_eq!(on(&pattern).names(&name), matches(pattern.as_bytes(), name.as_bytes()));
        }
    }

    #[test]
    fn event_must_fit_both_lists_of_prefixes() {
        let lists = |items: &[&str]| Some(items.iter().map(|&item| item.to_owned()).collect());
        let grant =
            Grant { type_prefixes: lists(&["order.", "cart."]), source_prefixes: lists(&["/shop/"]), ..on("*") };
        assert!(grant.admits_event("cart.filled", "/shop/eu"));
        assert!(!grant.admits_event("invoice.sent", "/shop/eu"));
        assert!(!grant.admits_event("order.placed", "/billing/shop/"));
    }
}
