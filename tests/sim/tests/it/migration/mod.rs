//! Data directories and a backup of format 1, as release 0.1.0 wrote them.

mod archive;

use std::path::Path;
use std::time::Duration;

use weirline_backup::{Piece, Renumbering, decode_piece};
use weirline_control::format1::SHARED_LETTER_LOG;
use weirline_control::{Command, Entry, Outcome, State, Topic, TopicKind, delivery};
use weirline_record::NodeId;
use weirline_replica::GroupId;
use weirline_sim::world::DATA_DIR;
use weirline_sim::{Task, World};
use weirline_store::offline::{Item, Reader};

use self::archive::{KILLED, STOPPED, Written, unpack, with_state};

/// The commands in a node's control log.
fn commands(world: &World, node: u32) -> Vec<weirline_store::Entry> {
    let disk = world.node(node).disk().handle();
    let read = async move {
        let (mut reader, mut all) = (Reader::open(disk, &Path::new(DATA_DIR).join("metadata")).await.unwrap(), vec![]);
        while let Some(Item::Entry(entry)) = reader.next().await.unwrap() {
            all.extend((entry.kind == 0).then_some(entry));
        }
        all
    };
    world.finish(world.spawn(read)).unwrap()
}

fn start_all(world: &World) {
    world.nodes().iter().for_each(|node| node.start());
}

/// Whether a node has applied the mark, and not yet the last entry.
fn is_between(world: &World, node: u32) -> bool {
    let is_marked = |state: &State| state.cluster.as_ref().is_some_and(|cluster| cluster.format_version > 1);
    with_state(world, node, |state| is_marked(state) && state.is_migrating()).unwrap_or(false)
}

#[test]
fn entries_of_format_1_give_the_bytes_that_the_release_had() {
    for written in [KILLED, STOPPED] {
        let (mut state, mut unmatched) = (State::default(), vec!["first.snapshot", "second.snapshot"]);
        for entry in commands(&written.world(1), 1) {
            state.apply_entry(entry.index, Entry::decode(&entry.data).unwrap());
            let checkpoint = state.encode();
            // A backup's snapshot ends with the state.
            unmatched.retain(|name| !written.file(name).ends_with(&checkpoint));
            state = State::decode(&checkpoint).unwrap();
        }
        assert_eq!(unmatched, [""; 0]);
    }
}

#[test]
fn no_cursor_is_given_out_between_the_mark_and_the_last_entry() {
    let mut state = State::default();
    for entry in commands(&STOPPED.world(1), 1) {
        state.apply_entry(entry.index, Entry::decode(&entry.data).unwrap());
    }
    let resume = || Command::Delivery(delivery::Command::Resume { node: NodeId(1), session: 0, cores: 1 });
    let outcomes = [resume(), Command::FinishMigration, resume()].map(|it| state.apply(state.applied_index + 1, it));
    assert!(matches!(outcomes, [Outcome::Refused(_), Outcome::Done, Outcome::Delivery(_)]), "{outcomes:?}");
}

#[test]
fn restore_that_the_release_had_only_begun_is_dropped() {
    let (mut state, mut entries) = (State::default(), commands(&STOPPED.world(1), 1).into_iter());
    while !state.is_restoring() {
        let entry = entries.next().unwrap();
        state.apply_entry(entry.index, Entry::decode(&entry.data).unwrap());
    }
    state.apply(state.applied_index + 1, Command::AuditOnly);
    assert!(!state.awaits_cursors() && state.topics.all().eq(state.topics.cursors()));
}

#[test]
fn directories_of_format_1_open_whole_and_lose_their_shared_log() {
    for written in [KILLED, STOPPED] {
        let world = written.world(1);
        start_all(&world);
        world.wait_until_ready();
        let shared = Path::new(DATA_DIR).join(format!("partitions/{}-0-", SHARED_LETTER_LOG.topic));
        let is_shared = |path: &Path| path.to_str().unwrap().starts_with(shared.to_str().unwrap());
        world.run_for(Duration::from_secs(2));
        assert!(world.nodes().iter().flat_map(|node| node.disk().files()).all(|(path, _)| !is_shared(&path)));
        written.assert_whole(&world, "at once");
    }
}

#[test]
fn node_without_a_majority_stores_nothing_of_the_new_format() {
    let world = KILLED.world(1);
    for node in 1..=3 {
        world.node(node).start();
        world.run_for(Duration::from_secs(10));
        assert_eq!(with_state(&world, node, |state| state.encode()[0]), Some(1));
        world.stop(node);
        assert!(commands(&world, node).iter().all(|entry| entry.data[0] == 1));
    }
}

#[test]
fn majority_with_different_tails_migrates_and_the_last_node_follows() {
    for absent in 1..=3 {
        let world = KILLED.world(absent.into());
        (1..=3).filter(|&node| node != absent).for_each(|node| world.node(node).start());
        world.wait_until_ready();
        world.restart(absent);
        KILLED.assert_whole(&world, &format!("without node {absent}"));
    }
}

#[test]
fn retention_takes_nothing_from_a_migration_that_waits() {
    let world = KILLED.world(1);
    start_all(&world);
    world.wait_for("the mark", || (1..=3).any(|node| is_between(&world, node)));
    // The driver is on the first core, and this stops half of the groups that it writes to.
    world.nodes().iter().for_each(|node| node.stall(1, weirline_runtime::Queue::Data, Duration::from_secs(20)));
    world.run_for(Duration::from_secs(19));
    assert!((1..=3).all(|node| is_between(&world, node) && !world.node(node).is_ready()));
    world.wait_until_ready();
    KILLED.assert_whole(&world, "after the wait");
}

/// How many entries a node has applied to its cursor groups and dead-letter logs, after the mark. The last entry counts too.
fn steps_taken(world: &World, node: u32) -> Option<u64> {
    let is_new = |group: &GroupId| {
        with_state(world, node, |state| state.topics.get(group.topic).is_some_and(|it| it.kind != TopicKind::Events))
    };
    if with_state(world, node, |state| state.cluster.is_some() && !state.is_migrating())? {
        return Some(u64::MAX);
    }
    let groups = (0..2).filter_map(|core| world.node(node).broker(core)).flat_map(|broker| broker.inspect().groups());
    let applied = groups.filter(|(id, _)| is_new(id) == Some(true)).map(|(_, group)| group.applied_index());
    is_between(world, node).then(|| applied.sum())
}

fn crash_and_check(written: Written, world: &World, victims: &[u32], when: &str) {
    victims.iter().for_each(|&victim| world.node(victim).crash());
    start_all(world);
    world.wait_until_ready();
    written.assert_whole(world, &format!("after a crash of {victims:?} {when}"));
}

/// Gives the number of steps. It strikes at every `stride`th, each time at the next of `victims`.
fn crash_at_steps(written: Written, stride: usize, victims: &[&[u32]]) -> u64 {
    for (step, victims) in (0..).step_by(stride).zip(victims.iter().cycle()) {
        let world = written.world(step);
        start_all(&world);
        let taken = || (1..=written.nodes).filter_map(|node| steps_taken(&world, node)).max();
        world.wait_for("the step", || taken() >= Some(step));
        let is_last = taken() == Some(u64::MAX);
        crash_and_check(written, &world, victims, &format!("at step {step}"));
        if is_last {
            return step;
        }
    }
    unreachable!("the steps do not end")
}

#[test]
fn crash_of_a_lone_node_at_each_step_of_the_migration_loses_nothing() {
    assert!(crash_at_steps(STOPPED, 1, &[&[1]]) > 8);
}

#[test]
fn crash_of_one_node_or_all_during_the_migration_loses_nothing() {
    assert!(crash_at_steps(KILLED, 9, &[&[1, 2, 3], &[1], &[2], &[3]]) > 8);
}

#[test]
#[ignore = "it takes minutes"]
fn crash_in_each_disk_operation_of_the_first_start_loses_nothing() {
    for operations in 0.. {
        let world = STOPPED.world(operations.into());
        let node = world.node(1);
        node.start();
        node.crash_in_disk_operation(operations);
        world.wait_for("a crash or the end", || !node.is_up() || node.is_ready());
        if node.is_up() {
            return assert!(operations > 100, "the start was too quick to be interrupted");
        }
        crash_and_check(STOPPED, &world, &[1], &format!("in operation {operations}"));
    }
}

fn start_restore(world: &World) -> Task<()> {
    let (restores, mut files) = (world.node(1).services(0).unwrap().restores, unpack(KILLED.file("backup.tar")));
    let snapshot = bytes::Bytes::from(files.remove(Path::new("snapshot")).unwrap());
    world.spawn_on(1, 0, async move |_, context| {
        restores.begin(&context, snapshot.clone()).await.unwrap();
        for piece in files.into_values() {
            restores.import(&context, piece.into()).await.unwrap();
        }
        restores.finish(&context, snapshot).await.unwrap();
    })
}

#[test]
fn backup_of_format_1_restores_whole_through_a_crash_in_its_conversion() {
    for (nodes, letters) in [(1, 1), (3, 1), (1, 15)] {
        let world = World::builder(letters).nodes(nodes).cores(2).start();
        let copied = || {
            let groups = (0..2).flat_map(|core| world.node(1).broker(core).unwrap().inspect().groups());
            let kind = |id: GroupId| with_state(&world, 1, |state| Some(state.topics.get(id.topic)?.kind)).flatten();
            let logs = groups.filter(|&(id, _)| matches!(kind(id), Some(TopicKind::DeadLetters { .. })));
            logs.map(|(_, log)| log.end_offset().0).sum::<u64>()
        };
        drop(start_restore(&world));
        world.wait_for("letters to be copied", || copied() >= letters);
        assert_eq!(with_state(&world, 1, State::is_restoring), Some(true));
        world.restart(1);
        world.finish(start_restore(&world)).unwrap();
        assert_eq!(with_state(&world, 1, |state| state.topics.get(SHARED_LETTER_LOG.topic).is_none()), Some(true));
        KILLED.assert_whole(&world, &format!("on {nodes} nodes"));
    }
}

#[test]
fn one_topic_of_a_backup_of_format_1_restores_whole_beside_others() {
    let world = World::builder(1).cores(2).start();
    ["first", "second"].into_iter().for_each(|name| crate::support::create_topic(&world, name));
    let (restores, mut files) = (world.node(1).services(0).unwrap().restores, unpack(KILLED.file("backup.tar")));
    let snapshot = bytes::Bytes::from(files.remove(Path::new("snapshot")).unwrap());
    world.call(1, 0, async move |_, context| {
        let places = restores.begin_topic(&context, snapshot.clone(), "t", "t").await.unwrap();
        let places = Renumbering::decode(&places).unwrap();
        for piece in files.values().map(|bytes| decode_piece(bytes).unwrap()) {
            if let Some(&topic) = places.logs.get(&piece.group.topic) {
                let piece = Piece { group: GroupId { topic, ..piece.group }, ..piece };
                restores.import(&context, piece.encode()).await.unwrap();
            }
        }
        restores.finish_topic(&context, snapshot, places.topic).await.unwrap();
    });
    let is_shared_log = |topic: &Topic| topic.kind == TopicKind::Events && topic.name.starts_with("t/");
    assert_eq!(with_state(&world, 1, |state| state.topics.all().any(|topic| is_shared_log(topic))), Some(false));
    KILLED.assert_whole(&world, "restored alone");
}
