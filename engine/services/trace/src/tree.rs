//! Arranging a flow's events by `causationid`. Whatever they claim, each stands in the result exactly once.
//!
//! Nothing here recurses, because a flow may be one long chain.

use std::collections::BTreeMap;

use serde::Serialize;

/// What an event's `causationid` led to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Cause {
    /// It has none.
    None,
    Found,
    /// No event of the trace has that id.
    Missing,
    /// The causes lead back to this event, the earliest of their ring, so it stands as a root.
    Cycle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Branch {
    /// A position in the input.
    pub event: usize,
    pub cause: Cause,
    /// A position in the output.
    pub parent: Option<usize>,
    pub depth: usize,
}

/// `links` has each event's `id` and `causationid`, oldest first. The result is in depth-first order.
pub(super) fn arrange(links: &[(&str, Option<&str>)]) -> Vec<Branch> {
    let mut by_id: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
    links.iter().enumerate().for_each(|(at, (id, _))| by_id.entry(id).or_default().push(at));
    // Ids repeat when an event is forwarded or sent twice. The cause is the last one before, else the first one after.
    let parent_of = |(at, (_, cause)): (usize, &(&str, Option<&str>))| {
        let Some(cause) = cause else { return (None, Cause::None) };
        let Some(bearers) = by_id.get(cause) else { return (None, Cause::Missing) };
        let (before, rest) = bearers.split_at(bearers.partition_point(|&bearer| bearer < at));
        (Some(*before.last().or(rest.iter().find(|&&bearer| bearer != at)).unwrap_or(&at)), Cause::Found)
    };
    let (mut parents, mut causes): (Vec<Option<usize>>, Vec<Cause>) = links.iter().enumerate().map(parent_of).unzip();

    let mut walked_from = vec![None; links.len()];
    for start in 0..links.len() {
        let mut at = Some(start);
        while let Some(event) = at.filter(|&event| walked_from[event].is_none()) {
            (walked_from[event], at) = (Some(start), parents[event]);
        }
        if let Some(met) = at.filter(|&event| walked_from[event] == Some(start)) {
            let ring = std::iter::successors(Some(met), |&event| parents[event].filter(|&next| next != met));
            let earliest = ring.min().unwrap_or(met);
            (parents[earliest], causes[earliest]) = (None, Cause::Cycle);
        }
    }

    let (mut children, mut waiting) = (vec![Vec::new(); links.len()], Vec::new());
    for (event, parent) in parents.iter().enumerate().rev() {
        match parent {
            Some(parent) => children[*parent].push(event),
            None => waiting.push((event, None, 0)),
        }
    }
    let mut branches = Vec::with_capacity(links.len());
    while let Some((event, parent, depth)) = waiting.pop() {
        waiting.extend(children[event].iter().map(|&child| (child, Some(branches.len()), depth + 1)));
        branches.push(Branch { event, cause: causes[event], parent, depth });
    }
    branches
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From words like `b<a`, for an event `b` that `a` caused, to a word for each event with a dot for each level.
    fn drawn(flow: &str) -> String {
        let link = |word| str::split_once(word, '<').map_or((word, None), |(id, cause)| (id, Some(cause)));
        let links: Vec<_> = flow.split(' ').map(link).collect();
        let word = |branch: Branch| {
            let mark = match branch.cause {
                Cause::Missing => "?",
                Cause::Cycle => "!",
                Cause::None | Cause::Found => "",
            };
            format!("{}{}{mark}", ".".repeat(branch.depth), links[branch.event].0)
        };
        arrange(&links).into_iter().map(word).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn effects_stand_under_their_causes_whatever_order_they_were_stored_in() {
        assert_eq!(drawn("d<b a b<a c<a e"), "a .b ..d .c e");
    }

    #[test]
    fn cycles_and_missing_causes_become_marked_roots() {
        assert_eq!(drawn("x<b a<c b<a c<b s<s m<gone n<m"), "a! .b ..x ..c s! m? .n");
    }

    #[test]
    fn repeated_id_takes_the_effects_that_follow_it() {
        assert_eq!(drawn("a b<a a c<a a<a"), "a .b a .c .a");
    }

    #[test]
    fn long_ring_needs_no_stack() {
        let ids: Vec<String> = (0..10_000).map(|id| id.to_string()).collect();
        let links: Vec<_> = (0..ids.len()).map(|at| (&*ids[at], Some(&*ids[(at + 9_999) % 10_000]))).collect();
        assert_eq!(arrange(&links).last().map(|branch| (branch.depth, branch.parent)), Some((9_999, Some(9_998))));
    }
}
