//! Seeded runs of random faults under load. Afterwards the group must heal, with every acknowledged entry.
//!
//! `WEIRLINE_REPLICA_SEEDS=100..2000` runs other seeds than the fixed ones.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use weirline_record::Offset;
use weirline_replica::RaftSettings;
use weirline_store::sim::Faults;

use crate::cluster::{Cluster, GROUP, ms, payload};
use crate::executor::WORLD;
use crate::world::State;

const NODES: u32 = 4;

struct Run {
    cluster: Cluster,
    voters: Vec<u32>,
    /// Terms by index.
    acknowledged: Rc<RefCell<BTreeMap<u64, u64>>>,
    leaders: BTreeMap<u64, u32>,
    proposals: u64,
    /// The node whose stored bytes may go bad, in runs that keep three voters and so a good copy.
    rotting: Option<u32>,
}

impl Run {
    fn below(&self, limit: u64) -> u64 {
        self.cluster.executor.below(limit)
    }

    fn propose(&mut self) {
        for node in self.cluster.running() {
            let group = self.cluster.group(node);
            group.set_members(self.cluster.ids(&self.voters), Vec::new());
            if group.leader() == Some(self.cluster.id(node)) {
                assert_eq!(*self.leaders.entry(group.term()).or_insert(node), node, "a term has one leader");
            }
            for _ in 0..self.below(4) {
                self.proposals += 1;
                let Ok(proposal) = group.propose(payload(self.proposals, self.below(9000) as usize), 1) else { break };
                let (outcome, acknowledged) =
                    (group.committed(proposal.index, proposal.term), self.acknowledged.clone());
                self.cluster.executor.spawn(WORLD, async move {
                    if outcome.await.is_ok() {
                        assert_eq!(acknowledged.borrow_mut().insert(proposal.index, proposal.term), None);
                    }
                });
            }
        }
    }

    fn restart(&mut self, node: u32) {
        self.cluster.crash(node);
        self.cluster.nodes[&node].disk.set_faults(Faults::default());
        self.cluster.nodes[&node].disk.set_capacity(None);
        self.cluster.start(node);
    }

    fn heal_all(&mut self) {
        self.cluster.heal();
        self.cluster.network.loss_percent.set(0);
        for node in 1..=NODES {
            self.cluster.executor.resume(node);
            self.cluster.nodes[&node].disk.set_faults(Faults::default());
            self.cluster.nodes[&node].disk.set_capacity(None);
            if !self.cluster.running().contains(&node) || self.cluster.group(node).fault().is_some() {
                self.restart(node);
            }
        }
    }

    fn inject(&mut self) {
        let [node, other] = [(); 2].map(|()| 1 + self.below(NODES.into()) as u32);
        let cluster = &self.cluster;
        let group = cluster.running().contains(&node).then(|| cluster.group(node));
        match (self.below(19), group) {
            (0, _) => self.cluster.crash(node),
            (1, _) => self.restart(node),
            (2, _) => {
                (1..=NODES).for_each(|node| self.cluster.crash(node));
                (1..=NODES).for_each(|node| self.restart(node));
            }
            (3, _) => cluster.isolate(node),
            (4, _) => drop(cluster.network.cut.borrow_mut().insert((node, other))),
            (5, _) => cluster.network.loss_percent.set(self.below(30)),
            (6, _) => cluster.executor.pause(node),
            (7, _) => cluster.nodes[&node].disk_delay.set(ms(1 + self.below(15))),
            (8, _) => cluster.nodes[&node].disk.set_faults(Faults { failed_write: 0.1, ..Default::default() }),
            (9, _) => cluster.nodes[&node].disk.set_capacity(Some(self.below(2 << 20))),
            (10, _) if self.rotting.is_none() => {
                let chosen = 1 + self.below((1 << NODES) - 1);
                self.voters = (1..=NODES).filter(|voter| chosen >> (voter - 1) & 1 == 1).collect();
            }
            (10, _) => self.voters = (1..=NODES).filter(|&voter| voter != node).collect(),
            (11, Some(group)) => group.transfer_leader(cluster.id(other)),
            (12, Some(group)) => {
                let floor = Offset(group.end_offset().0.saturating_sub(10));
                cluster.executor.spawn(node, async move { group.drop_before(floor).await });
            }
            (13, _) => self.rot(),
            (14, _) => self.wipe(node),
            _ => self.heal_all(),
        }
    }

    /// Only a group that is whole can spare a disk.
    fn wipe(&mut self, node: u32) {
        self.heal_all();
        self.cluster.run_for(ms(2000));
        let Some(leader) = self.cluster.leader_of(GROUP).map(|leader| self.cluster.group(leader)) else { return };
        let status = leader.status();
        let is_settled = status.voters == self.cluster.ids(&self.voters) && status.last_index == status.commit_index;
        if self.rotting.is_none() && is_settled && status.voters.len() >= 3 && status.in_sync == status.voters {
            self.cluster.wipe(node);
            self.cluster.start(node);
        }
    }

    /// Damages an entry that every voter holds, and lets a scrub look for it.
    fn rot(&mut self) {
        let cluster = &self.cluster;
        let Some(node) = self.rotting.filter(|_| cluster.running().len() == NODES as usize) else { return };
        let held_by_all = (1..=NODES).map(|node| cluster.group(node).applied_index()).min().unwrap();
        let numbers = cluster.ledger(node).numbers.borrow().range(..held_by_all).map(|it| *it.1).next_back();
        if numbers.is_some_and(|number| cluster.try_damage(node, number).is_some()) {
            let group = cluster.group(node);
            cluster.executor.spawn(node, async move { while !group.scrub_step(1 << 20).await {} });
        }
    }
}

/// The final state, and how many entries were acknowledged.
fn run(seed: u64, adjust: impl FnOnce(&mut RaftSettings)) -> (State, usize) {
    let mut cluster = Cluster::empty(seed);
    cluster.settings.tail_cache_bytes = [0, 40_000, 1 << 20][seed as usize % 3];
    cluster.settings.message_bytes = 20_000;
    cluster.settings.window_bytes = [16 << 20, 30_000][seed as usize / 3 % 2];
    cluster.settings.idle_ticks = 4;
    cluster.compact = seed.is_multiple_of(5);
    adjust(&mut cluster.settings);
    let mut cluster = cluster.founded(3);
    cluster.start(NODES);
    let mut run = Run {
        cluster,
        voters: vec![1, 2, 3],
        acknowledged: Rc::default(),
        leaders: BTreeMap::new(),
        proposals: 0,
        rotting: seed.is_multiple_of(2).then_some(1 + (seed / 2 % 3) as u32),
    };
    for _ in 0..40 {
        for _ in 0..4 {
            let pause_ms = [3, 30, 900][run.below(3) as usize];
            run.cluster.run_for(ms(run.below(pause_ms)));
            run.propose();
        }
        run.cluster.run_for(ms(run.below(4)));
        run.inject();
    }

    for _ in 0..2 {
        run.heal_all();
        run.cluster.run_for(ms(3000));
    }
    run.propose();
    let Run { cluster, voters, acknowledged, .. } = run;
    cluster.run_until("the voters agree", |it| {
        let Some(leader) = it.leader_of(GROUP).map(|node| it.group(node).status()) else { return false };
        voters.iter().map(|&node| it.group(node)).all(|group| {
            let status = group.status();
            (group.applied_index(), status.commit_index) == (leader.last_index, leader.last_index)
                && status.voters == it.ids(&voters)
                && !status.recovering
        })
    });
    let state = cluster.ledger(voters[0]).state.get();
    assert!(voters.iter().all(|&node| cluster.ledger(node).state.get() == state));
    // Each state is a digest of all before it, so the last one's being in the history vouches for the rest.
    let history = cluster.history.borrow();
    assert_eq!(history.last_key_value().map(|it| *it.1).unwrap_or_default(), state, "an applied entry is lost");
    assert_eq!(history.len() as u64, state.events, "an applied entry is lost");
    assert!(acknowledged.borrow().keys().all(|&index| history.contains_key(&(GROUP, index))));
    (state, acknowledged.borrow().len())
}

#[test]
fn random_faults_lose_no_acknowledged_entry() {
    let seeds = std::env::var("WEIRLINE_REPLICA_SEEDS").unwrap_or_else(|_| "0..15".into());
    let (first, end) = seeds.split_once("..").expect("seeds are written FIRST..END");
    let mut acknowledged = 0;
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        println!("seed {seed}");
        acknowledged += run(seed, |_| {}).1;
    }
    assert!(acknowledged > 0);
}

#[test]
fn seed_replays_exactly() {
    assert_eq!(run(7, |_| {}), run(7, |_| {}));
}

#[cfg(feature = "planted-faults")]
#[test]
fn acknowledging_before_the_sync_is_caught() {
    let fails = |seed| std::panic::catch_unwind(|| run(seed, |it| it.planted.acknowledge_before_sync = true)).is_err();
    assert!((0..15).any(fails));
}
