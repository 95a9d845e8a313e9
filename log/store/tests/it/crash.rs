//! A crash at every point at which the disk can be cut, and again at every point of the recovery.

use weirline_store::sim::SimDisk;
use weirline_store::{Log, Options};

use crate::model::Model;
use crate::support::*;

/// Runs a fixed workload until the disk crashes. `None` if the workload ended first.
fn crashed_at(workload: u64, cut: u64, tear: u64, options: &Options) -> Option<(SimDisk, Model)> {
    let (disk, mut model) = (SimDisk::new(cut * 31 + tear), Model::new(workload));
    disk.crash_after(cut);
    if let Ok((log, _)) = open(&disk, options) {
        let outcome = (0..90).try_for_each(|_| block_on(model.step(&log))).and_then(|()| block_on(log.close()));
        assert!(outcome.is_ok() || disk.crashes() == 1, "{outcome:?}");
    }
    (disk.crashes() == 1).then_some((disk, model))
}

#[test]
fn recovery_keeps_everything_acknowledged_at_every_cut_point() {
    let (mut cuts, mut torn_tails) = (0, 0);
    for (workload, options) in [
        (1, options(16 << 10)),
        (2, options(40 << 10)),
        (3, options(24 << 10)),
        (5, journaled(options(60 << 10))),
        (6, journaled(options(1 << 20))),
    ] {
        for (disk, mut model) in (0..).map_while(|cut| crashed_at(workload, cut, 0, &options)) {
            let (log, recovery) = open(&disk, &options).unwrap();
            model.recovered(&log, &recovery);
            (cuts, torn_tails) = (cuts + 1, torn_tails + u32::from(log.torn_tail().is_some()));
            (0..15).try_for_each(|_| block_on(model.step(&log))).unwrap();
            disk.crash();
            let (log, recovery) = open(&disk, &options).unwrap();
            model.recovered(&log, &recovery);
            assert_eq!(block_on(weirline_store::offline::verify(disk.handle(), directory())).unwrap().damage, []);
        }
    }
    assert!(cuts > 400 && torn_tails > 20, "the workloads gave only {cuts} cuts and {torn_tails} torn writes");
}

#[test]
fn second_crash_during_recovery_changes_nothing() {
    crash_twice(options(24 << 10));
}

#[test]
fn second_crash_during_a_replay_changes_nothing() {
    crash_twice(journaled(options(100 << 10)));
}

fn crash_twice(options: Options) {
    let mut second_cuts = 0;
    for cut in 0.. {
        let Some((disk, _)) = crashed_at(4, cut, 1, &options) else { break };
        let (log, _) = open(&disk, &options).unwrap();
        let undisturbed = (log.end(), log.hard_state(), log.torn_tail().map(|torn_tail| torn_tail.after_index));
        // A recovery with nothing to cut takes the same few steps each time, so a sample of those is enough.
        if undisturbed.2.is_none() && cut % 8 != 0 {
            continue;
        }
        for second_cut in 0.. {
            let (disk, mut model) = crashed_at(4, cut, 1, &options).unwrap();
            disk.crash_after(second_cut);
            if open(&disk, &options).is_ok() {
                break;
            }
            second_cuts += 1;
            let (log, recovery) = open(&disk, &options).unwrap();
            model.recovered(&log, &recovery);
            assert_eq!(
                (log.end(), log.hard_state(), log.torn_tail().map(|torn_tail| torn_tail.after_index)),
                undisturbed
            );
            let in_segment = log.torn_tail().filter(|torn_tail| torn_tail.file.starts_with(directory()));
            assert!(in_segment.is_none_or(|torn_tail| disk.content(&torn_tail.kept_in.unwrap()).is_some()));
        }
    }
    assert!(second_cuts > 200, "only {second_cuts} recoveries were cut");
}

#[test]
fn crash_during_destroy_leaves_the_whole_log_or_none() {
    for seed in 0..4 {
        for cut in 0.. {
            let mut fixture = Fixture::with(SimDisk::new(seed * 100 + cut), options(16 << 10));
            fixture.commit_many(5, 1, 5000);
            fixture.disk.crash_after(cut);
            let finished = block_on(fixture.log.destroy()).is_ok();
            // The opening that clears the rest away may be cut too.
            fixture.disk.crash_after(4 + seed * 2 + cut % 7);
            drop(open(&fixture.disk, &fixture.options));
            fixture.restart();
            if fixture.log.last_index() == 0 {
                fixture.entries.clear();
            }
            fixture.assert_sound();
            if finished {
                assert!(fixture.entries.is_empty());
                break;
            }
        }
    }
}

#[test]
fn destroy_frees_every_byte_and_descriptor() {
    let fixture = Fixture::filled();
    read_all(&fixture.log);
    block_on(fixture.log.destroy()).unwrap();
    assert_eq!((fixture.disk.used_bytes(), fixture.disk.counts().open_files), (0, 0));
    assert!(!block_on(Log::exists(&*fixture.disk.handle(), directory())).unwrap());
}

#[test]
fn crash_during_a_repair_leaves_the_damage_or_the_repair() {
    for damaged in [4, 47] {
        for cut in 0.. {
            let mut fixture = Fixture::filled();
            fixture.flip_in(damaged);
            fixture.damage_at(damaged);
            fixture.disk.crash_after(cut);
            let finished = block_on(fixture.log.repair(&fixture.entries)).is_ok();
            fixture.restart();
            scrub_all(&fixture.log);
            let left = fixture.damaged_entries();
            assert!(left.is_empty() || (left == [damaged] && !finished), "{left:?}");
            fixture.repair();
            fixture.assert_sound();
            if finished {
                break;
            }
        }
    }
}
