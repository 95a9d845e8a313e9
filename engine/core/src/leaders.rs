//! Who leads each group, as far as this core knows, and how a request finds the leader.
//!
//! The knowledge is only a hint: a core that does not lead refuses, and says who it thinks does. Hints come from this
//! node's own replicas, from refusals and from the metadata log, and the one with the highest term wins.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::time::Duration;

use futures_util::future::{Either, select};
use weirline_record::{Address, NodeId};
use weirline_replica::{GroupId, ProposeError};
use weirline_runtime::{Cores, Runtime, Siblings, Signal};

use crate::{Code, FIRST_CORE, GroupWatch, Peers, Problem, Request, Settings, View};

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// What to do with a request whose outcome is unknown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Retry {
    /// Send it again: doing it twice is the same as doing it once.
    Always,
    /// Give up. It is sent again only when it has surely had no effect.
    IfRefused,
}

pub struct Leaders {
    settings: Rc<Settings>,
    runtime: Rc<dyn Runtime>,
    view: Rc<View>,
    peers: Rc<Peers>,
    siblings: Siblings<Leaders>,
    hints: RefCell<BTreeMap<GroupId, (NodeId, u64)>>,
    watches: RefCell<Vec<Weak<GroupWatch>>>,
    pub changed: Signal,
}

impl Leaders {
    pub(crate) fn new(
        settings: &Rc<Settings>,
        runtime: &Rc<dyn Runtime>,
        cores: &Rc<Cores>,
        view: &Rc<View>,
        peers: &Rc<Peers>,
    ) -> Rc<Leaders> {
        let leaders = Rc::new_cyclic(|leaders| Leaders {
            settings: settings.clone(),
            runtime: runtime.clone(),
            view: view.clone(),
            peers: peers.clone(),
            siblings: cores.siblings(leaders),
            hints: RefCell::default(),
            watches: RefCell::default(),
            changed: Signal::default(),
        });
        view.on_change(&leaders, |leaders, change| {
            for group in change.placed.iter().filter(|&&group| leaders.is_deleted(group)) {
                leaders.hints.borrow_mut().remove(group);
            }
            leaders.tell(change.placed);
            leaders.tell(change.led);
        });
        leaders
    }

    /// Tells every core of this node of these leaders, each with its group and term.
    pub fn announce(&self, hints: Vec<(GroupId, NodeId, u64)>) {
        self.siblings
            .tell_all(move |leaders| hints.iter().for_each(|&(group, node, term)| leaders.learn(group, node, term)));
    }

    pub fn learn(&self, group: GroupId, node: NodeId, term: u64) {
        if self
            .hints
            .borrow()
            .get(&group)
            .is_none_or(|&(known, known_term)| (term, node != known) > (known_term, false))
            && !self.is_deleted(group)
        {
            self.hints.borrow_mut().insert(group, (node, term));
            self.tell(&[group]);
        }
    }

    /// From now on it is given each group whose leader or replicas may have changed.
    pub fn watch(&self) -> Rc<GroupWatch> {
        let watch = Rc::default();
        self.watches.borrow_mut().push(Rc::downgrade(&watch));
        watch
    }

    fn tell(&self, groups: &[GroupId]) {
        if !groups.is_empty() {
            self.watches
                .borrow_mut()
                .retain(|watch| watch.upgrade().map(|it| it.add(groups.iter().copied())).is_some());
            self.changed.notify();
        }
    }

    fn is_deleted(&self, group: GroupId) -> bool {
        group != GroupId::METADATA && self.view.state().topics.has_retired(group, u32::MAX)
    }

    /// The node that last led `group`. It may since have died.
    pub fn leader_of(&self, group: GroupId) -> Option<NodeId> {
        self.hint(group).map(|(node, _)| node)
    }

    pub fn hint(&self, group: GroupId) -> Option<(NodeId, u64)> {
        let recorded = self.view.state().topics.partition(group).and_then(|partition| partition.leader);
        let heard = self.hints.borrow().get(&group).copied();
        recorded.into_iter().chain(heard).max_by_key(|&(_, term)| term)
    }

    /// The refusal of a core that does not lead `group`.
    pub fn not_leader(&self, group: GroupId) -> Problem {
        let mut problem = Problem::new(Code::NotLeader, format!("{} has no leader on this core", self.name_of(group)));
        problem.leader = self.hint(group);
        problem
    }

    /// Why a group took no entry.
    pub fn refusal(&self, group: GroupId, error: ProposeError) -> Problem {
        match error {
            ProposeError::NotLeader => self.not_leader(group),
            ProposeError::DiskFull => {
                Problem::new(Code::DiskFull, format!("the disk of node {} is full", self.settings.node))
            }
            ProposeError::TooLarge => Problem::new(Code::TooLarge, error.to_string()),
            ProposeError::Fenced(cause) => self.fenced(group, &cause),
        }
    }

    /// The answer for an entry whose leader stepped down before it knew the entry's fate.
    pub fn deposed(&self, group: GroupId) -> Problem {
        let mut problem =
            Problem::unavailable(format!("{} lost its leader before the write was confirmed", self.name_of(group)));
        problem.leader = self.hint(group);
        problem.with_unknown_outcome()
    }

    /// The refusal of a core whose replica of `group` is damaged.
    pub fn fenced(&self, group: GroupId, cause: &str) -> Problem {
        let mut problem = Problem::new(
            Code::Fenced,
            format!("{} is fenced on node {}: {cause}", self.name_of(group), self.settings.node),
        );
        problem.leader = self.hint(group);
        problem
    }

    /// How messages name a group.
    pub fn name_of(&self, group: GroupId) -> String {
        match self.view.state().topics.get(group.topic) {
            Some(topic) => format!("partition {} of topic {:?}", group.partition, topic.name),
            None if group == GroupId::METADATA => "the metadata log".into(),
            None => format!("partition {}", group.partition),
        }
    }

    /// The cores that hold `group`: the supposed leader, then the others.
    pub fn holders_of(&self, group: GroupId) -> Vec<Address> {
        let (state, leader) = (self.view.state(), self.leader_of(group));
        let mut holders: Vec<Address> = match state.topics.partition(group) {
            Some(partition) => partition.holders().filter_map(|held| state.address_of(group, held.id.node)).collect(),
            None if group == GroupId::METADATA => {
                let seeds = self.settings.seeds.iter().flat_map(BTreeMap::keys);
                let mut nodes: Vec<NodeId> = state.members.keys().chain(seeds).chain(&leader).copied().collect();
                nodes.push(self.settings.node);
                nodes.sort();
                nodes.dedup();
                nodes.into_iter().map(|node| Address { node, core: FIRST_CORE }).collect()
            }
            None => Vec::new(),
        };
        holders.sort_by_key(|address| Some(address.node) != leader);
        holders
    }

    /// Sends `request` to the leader of `group`, following it through elections for as long as the request timeout.
    pub async fn call<R: Request>(&self, group: GroupId, request: R, retry: Retry) -> Result<R::Response, Problem> {
        self.call_within(group, request, retry, self.settings.timing.request_timeout()).await
    }

    pub async fn call_within<R: Request>(
        &self,
        group: GroupId,
        request: R,
        retry: Retry,
        limit: Duration,
    ) -> Result<R::Response, Problem> {
        self.call_noting_repeat(group, request, retry, limit).await.map(|(response, _)| response)
    }

    /// Also tells whether an attempt before the one that was answered may have taken effect.
    pub async fn call_noting_repeat<R: Request>(
        &self,
        group: GroupId,
        request: R,
        retry: Retry,
        limit: Duration,
    ) -> Result<(R::Response, bool), Problem> {
        let deadline = self.runtime.now() + limit;
        let (mut unknown, mut misses, mut pause) = (false, 0, FIRST_PAUSE);
        let mut fenced = None;
        let problem = loop {
            let (hint, holders) = (self.hint(group), self.holders_of(group));
            if holders.is_empty() {
                break Problem::new(Code::NotFound, "the topic has been deleted");
            }
            let to = holders[misses % holders.len()];
            let left = deadline.saturating_sub(self.runtime.now());
            // Time is kept back to ask the others, in case the one that is silent is no longer the leader.
            let patience = if retry == Retry::Always && holders.len() > 1 { left.min(limit / 2) } else { left };
            let problem = match self.call_unless_deposed(group, to, request.clone(), patience).await {
                Ok(response) => {
                    if let Some((_, term)) = hint.filter(|&(node, _)| node != to.node) {
                        self.learn(group, to.node, term);
                    }
                    return Ok((response, unknown));
                }
                Err(problem) => problem,
            };
            unknown |= problem.outcome_unknown();
            if let Some((node, term)) = problem.leader.filter(|&(_, term)| hint.is_none_or(|(_, known)| term > known)) {
                self.learn(group, node, term);
            }
            // A node that has just won its election is about to be ready, and the next holder may be dead.
            let is_elect = problem.code == Code::NotLeader
                && pause < LONGEST_PAUSE
                && problem.leader.is_some_and(|(node, _)| node == to.node);
            match problem.code {
                _ if unknown && retry == Retry::IfRefused => break problem,
                Code::Fenced if holders.len() > 1 => fenced = Some(problem),
                Code::Archive => fenced = Some(problem),
                Code::NotLeader | Code::Unavailable => {}
                _ => break problem,
            }
            if self.runtime.now() + pause >= deadline {
                let name = self.name_of(group);
                break fenced.unwrap_or(Problem::unavailable(format!("{name} has no leader with a majority")));
            }
            let moved = || self.hint(group) != hint;
            self.runtime.timeout(pause, self.changed.until(moved)).await;
            (misses, pause) = (if moved() { 0 } else { misses + usize::from(!is_elect) }, LONGEST_PAUSE.min(pause * 2));
        };
        Err(if unknown { problem.with_unknown_outcome() } else { problem })
    }

    /// A dead leader never answers, so the wait ends as soon as its successor is known.
    async fn call_unless_deposed<R: Request>(
        &self,
        group: GroupId,
        to: Address,
        request: R,
        limit: Duration,
    ) -> Result<R::Response, Problem> {
        let before = self.hint(group);
        let deposed = async {
            let succeeded = |now: Option<(NodeId, u64)>| now != before && now.is_some_and(|(node, _)| node != to.node);
            self.changed.until(|| succeeded(self.hint(group))).await;
            // A leader that handed over is alive, and its answer is worth more than a guess.
            self.runtime.sleep(Duration::from_millis(50)).await;
        };
        match select(pin!(self.peers.call_within(to, request, limit)), pin!(deposed)).await {
            Either::Left((answer, _)) => answer,
            Either::Right(_) => {
                Err(Problem::unavailable(format!("{} changed its leader", self.name_of(group))).with_unknown_outcome())
            }
        }
    }
}
