//! Finds filters that no event can match.
//!
//! Invariant: the check overestimates what can happen. Whatever it cannot follow counts as possible, so a filter that
//! some event matches is never refused.

mod attribute;
mod condition;
mod estimate;
mod sql;

use condition::{Condition, Test, Ways};

use crate::dialect::{Comparison, Node};
use crate::{Cause, FilterError};

pub(crate) fn can_match(entries: &[Node]) -> Result<(), FilterError> {
    let refusal = |path, reason: &str| FilterError { path, column: None, cause: Cause::NeverMatches(reason.into()) };
    let mut together = Ways::any();
    for (index, entry) in entries.iter().enumerate() {
        let ways = condition(entry).yes;
        if let Some(reason) = ways.why_none() {
            return Err(refusal(format!("filters[{index}]"), reason));
        }
        together = together.and(&ways);
    }
    together.why_none().map_or(Ok(()), |reason| Err(refusal("filters".to_owned(), reason)))
}

/// Among the dialects an error is one more way not to match.
fn condition(node: &Node) -> Condition<'_> {
    match node {
        Node::Compare { comparison, attribute: name, text } => {
            let test = match comparison {
                Comparison::Exact => Test::Equals((**text).into()),
                Comparison::Prefix => Test::Prefix(text),
                Comparison::Suffix => Test::Suffix(text),
            };
            let Condition { yes, no } = attribute::tested(name, test);
            Condition { yes, no: no.or(attribute::exists(name).no) }
        }
        Node::All(nodes) => nodes.iter().map(condition).fold(Condition::constant(true), Condition::and),
        Node::Any(nodes) => nodes.iter().map(condition).reduce(Condition::or).unwrap_or_else(Condition::unknown),
        Node::Not(node) => condition(node).not(),
        Node::Sql(expression) => sql::condition(expression),
    }
}
