//! Members that join, leave, pause and commit while nodes crash, freeze and are cut off. The seeds are this file's own.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use weirline_groups::{Assignment, GroupError, Heartbeat, JOINING, Join, Kind, LEAVING, Phase};
use weirline_sim::{Weather, World};

use super::client::{Client, PARTITIONS, SESSION, at, beat, is_transient, join, place, run, who, world};

const MEMBERS: usize = 4;
const FAULTS: usize = 8;

struct Grant {
    member: String,
    generation: i32,
    partition: u32,
    at: Duration,
}

/// Its offset is its place in the history.
struct Commit {
    member: String,
    generation: i32,
    partition: u32,
    sent: Duration,
    /// Unless it was never told: when, and whether it was confirmed.
    answer: Option<(Duration, bool)>,
}

#[derive(Default)]
struct History {
    grants: Vec<Grant>,
    commits: Vec<Commit>,
    /// When each was sent, and the offset that it found in each partition.
    reads: Vec<(Duration, BTreeMap<u32, i64>)>,
    /// What each process uses now.
    held: [BTreeSet<u32>; MEMBERS],
}

impl History {
    fn problems(&self) -> BTreeSet<&'static str> {
        let (mut problems, mut owners) = (BTreeSet::new(), BTreeMap::new());
        for grant in &self.grants {
            if *owners.entry((grant.generation, grant.partition)).or_insert(&grant.member) != &grant.member {
                problems.insert("a partition has two owners in one generation");
            }
        }
        let confirmed = || self.commits.iter().filter_map(|it| Some((it, it.answer.filter(|it| it.1)?.0)));
        for (commit, _) in confirmed() {
            let mut rivals =
                self.grants.iter().filter(|it| it.partition == commit.partition && it.member != commit.member);
            if rivals.any(|it| it.generation > commit.generation && it.at < commit.sent) {
                problems.insert("a fenced member's commit was confirmed");
            }
        }
        for ((sent, found), partition) in self.reads.iter().flat_map(|read| (0..PARTITIONS).map(move |it| (read, it))) {
            let found = found.get(&partition).map(|&offset| &self.commits[offset as usize]);
            if found.is_some_and(|it| it.answer.is_some_and(|(_, is_confirmed)| !is_confirmed)) {
                problems.insert("a refused commit was stored");
            }
            let follows = |commit: &Commit, found: &Commit| {
                commit.generation > found.generation || found.answer.is_some_and(|(at, _)| at < commit.sent)
            };
            let mut before = confirmed().filter(|(it, at)| it.partition == partition && at < sent);
            if before.any(|(commit, _)| found.is_none_or(|found| follows(commit, found))) {
                problems.insert("a confirmed commit was lost");
            }
        }
        problems
    }
}

/// One consumer, through all its lives as a member.
struct Process {
    number: usize,
    client: Client,
    random: Rng,
    history: Rc<RefCell<History>>,
    is_calm: Rc<Cell<bool>>,
}

impl Process {
    fn hold(&self, member: &str, generation: i32, partitions: BTreeSet<u32>) {
        let (mut history, at) = (self.history.borrow_mut(), self.client.cluster.now());
        let grant = |&partition| Grant { member: member.to_owned(), generation, partition, at };
        history.grants.extend(partitions.iter().map(grant));
        history.held[self.number] = partitions;
    }

    async fn read(&self) {
        let sent = self.client.cluster.now();
        if let Ok(commits) = self.client.commits().await {
            let found = commits.into_iter().map(|(place, it)| (place.partition.0, it.offset)).collect();
            self.history.borrow_mut().reads.push((sent, found));
        }
    }

    /// Works for a while, or freezes past its session, and commits as if nothing had happened. Says whether it stays.
    async fn work(&mut self, member: &str, generation: i32) -> bool {
        let (cluster, is_stormy) = (self.client.cluster.clone(), !self.is_calm.get());
        let longest = if is_stormy && self.random.u8(..25) == 0 { SESSION * 3 } else { SESSION / 10 };
        cluster.sleep(longest.mul_f64(self.random.f64())).await;
        let held = self.history.borrow().held[self.number].clone();
        if let Some(partition) = self.random.choice(held) {
            let commit = Commit { member: member.to_owned(), generation, partition, sent: cluster.now(), answer: None };
            let number = self.history.borrow().commits.len();
            self.history.borrow_mut().commits.push(commit);
            let answer = self.client.commit(member, generation, place("t", partition), at(number as i64)).await;
            self.history.borrow_mut().commits[number].answer =
                (!is_transient(&answer)).then(|| (cluster.now(), answer.is_ok()));
        }
        if self.random.u8(..4) == 0 {
            self.read().await;
        }
        !is_stormy || self.random.u8(..30) > 0
    }

    async fn run_classic(mut self) {
        let mut id = String::new();
        loop {
            self.hold(&id, 0, BTreeSet::new());
            match self.live_one_generation(&id).await {
                Err(GroupError::MemberIdRequired(given)) => id = given,
                Ok(()) | Err(GroupError::UnknownMember) => id.clear(),
                Err(_) => {}
            }
        }
    }

    async fn live_one_generation(&mut self, id: &str) -> Result<(), GroupError> {
        let joined = self.client.join(Join { takes_id_first: true, ..join(id) }).await?;
        // By chance, so that a generation which took two assignments would show it.
        let mut shares = vec![Vec::new(); joined.members.len()];
        for partition in (0..PARTITIONS as u8).filter(|_| !joined.members.is_empty()) {
            shares[self.random.usize(..joined.members.len())].push(partition);
        }
        let assignments = joined.members.iter().zip(shares).map(|((who, _), it)| (who.member.clone(), Bytes::from(it)));
        let own = self.client.sync(&joined, assignments.collect()).await?;
        self.hold(id, joined.generation, own.iter().map(|&it| it.into()).collect());
        self.read().await;
        while self.work(id, joined.generation).await {
            let answer = self.client.renew(who(id), joined.generation).await;
            if !is_transient(&answer) {
                answer?;
            }
        }
        self.client.leave(who(id)).await
    }

    async fn run_assigned(mut self) {
        for life in 0.. {
            let (id, mut epoch, mut owned) = (format!("{}-{life}", self.number), JOINING, Assignment::new());
            self.hold(&id, 0, BTreeSet::new());
            loop {
                let answer = self.client.heartbeat(Heartbeat { owned: Some(owned.clone()), ..beat(&id, epoch) }).await;
                match answer {
                    Ok(answer) => {
                        (epoch, owned) = (answer.epoch, answer.assignment.unwrap_or(owned));
                        self.hold(&id, epoch, owned.iter().map(|(_, partition)| partition.0).collect());
                    }
                    Err(GroupError::UnknownMember) => break,
                    _ => assert!(is_transient(&answer), "a member that keeps the rules was told {answer:?}"),
                }
                if !self.work(&id, epoch).await {
                    let _ = self.client.heartbeat(beat(&id, LEAVING)).await;
                    break;
                }
            }
        }
    }
}

fn strike(world: &World, random: &mut Rng, coordinator: Option<u32>) {
    let node = world.node(coordinator.filter(|_| random.u8(..4) > 0).unwrap_or(random.u32(1..=3)));
    match random.u8(..6) {
        0 => node.crash(),
        1 => node.crash_in_disk_operation(random.u32(..20)),
        2 => node.pause(),
        3 => world.split(&[node.id().0]),
        4 => node.begin_stop(),
        _ => world.nodes().iter().for_each(|node| node.crash()),
    }
    world.run_for(Duration::from_millis(random.u64(200..5000)));
    world.heal();
    node.defuse();
    node.resume();
    world.nodes().iter().for_each(|node| node.start());
    world.run_for(Duration::from_millis(random.u64(500..4000)));
    world.nodes().iter().for_each(|node| node.start());
}

fn storm(seed: u64, kind: Kind) {
    let world = world(seed, 3);
    let (mut random, history, is_calm) =
        (world.random(), Rc::<RefCell<History>>::default(), Rc::<Cell<bool>>::default());
    let process = |number| Process {
        number,
        client: Client { retries: false, ..Client::new(&world, "g") },
        random: world.random(),
        history: history.clone(),
        is_calm: is_calm.clone(),
    };
    let processes: Vec<_> = (0..MEMBERS).map(process).collect();
    let known: Vec<_> = processes.iter().map(|it| it.client.coordinator.clone()).collect();
    for process in processes {
        drop(world.spawn(async move {
            if kind == Kind::Classic { process.run_classic().await } else { process.run_assigned().await }
        }));
    }
    let cuts_hold_frames = random.bool();
    world.set_weather(Weather { loss: 0.002, duplication: 0.01, delay: 0.002, cuts_hold_frames, ..Weather::default() });
    world.run_for(Duration::from_secs(2));
    for _ in 0..FAULTS {
        strike(&world, &mut random, known.iter().find_map(|it| Some(it.get()?.node.0)));
    }

    world.set_weather(Weather::default());
    is_calm.set(true);
    world.run_for(SESSION * 8);
    let (observer, history) = (Process { client: Client::new(&world, "g"), ..process(0) }, &history);
    let group = run(&world, observer.client.describe()).unwrap();
    assert_eq!((group.phase(), group.members.len()), (Phase::Stable, MEMBERS), "seed {seed}");
    run(&world, observer.read());
    let history = history.borrow();
    let mut held: Vec<u32> = history.held.iter().flatten().copied().collect();
    held.sort_unstable();
    assert_eq!(held, Vec::from_iter(0..PARTITIONS), "seed {seed}");
    assert_eq!(history.problems(), BTreeSet::new(), "seed {seed}");
    assert!(history.commits.iter().filter(|it| it.answer.is_some_and(|it| it.1)).count() > 100, "seed {seed}");
}

/// With a number in `WEIRLINE_GROUP_SEEDS`, so many are run.
fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("WEIRLINE_GROUP_SEEDS").map_or(1, |count| count.parse().unwrap())
}

#[test]
fn classic_group_keeps_one_owner_fences_commits_and_loses_none_in_a_storm() {
    seeds().for_each(|seed| storm(seed, Kind::Classic));
}

#[test]
fn consumer_group_keeps_one_owner_fences_commits_and_loses_none_in_a_storm() {
    seeds().for_each(|seed| storm(seed, Kind::Consumer));
}
