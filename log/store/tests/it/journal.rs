//! Several logs that share a journal.

use std::cell::Cell;
use std::path::PathBuf;
use std::rc::Rc;

use futures_util::future::join_all;
use weirline_store::offline::{self, Item, Reader};
use weirline_store::sim::{Faults, Operation, SimDisk};
use weirline_store::{Cause, Entry, HardState, Journal, Log, OldJournals, Options, WriteError};

use crate::model::for_seeds;
use crate::support::*;

struct Core {
    disk: SimDisk,
    journal: Journal,
    logs: Vec<Log>,
    /// What each log has acknowledged.
    entries: Vec<Vec<Entry>>,
}

fn place(number: usize) -> PathBuf {
    format!("/logs/{number}").into()
}

impl Core {
    /// Each log has two entries, of which the second is in the journal.
    fn new(seed: u64, logs: usize) -> Core {
        let disk = SimDisk::new(seed);
        let mut core = Core { journal: start_journal(&disk), disk, logs: Vec::new(), entries: vec![Vec::new(); logs] };
        core.logs = (0..logs).map(|number| core.open(number)).collect();
        (0..2).for_each(|_| core.commit(0..logs, 100).unwrap());
        core
    }

    fn open(&self, number: usize) -> Log {
        let options = Options { journal: Some(self.journal.clone()), ..Options::default() };
        block_on(Log::open(self.disk.handle(), &place(number), options)).unwrap().0
    }

    /// One entry for each of these logs, all at once.
    fn commit(&mut self, logs: std::ops::Range<usize>, bytes: usize) -> Result<(), WriteError> {
        let commit = async |(log, entries): (&Log, &mut Vec<Entry>)| {
            let entry = entry_after(log.end(), log.end().term.max(1), bytes);
            log.append(&entry)?;
            log.flush().await?;
            entries.push(entry);
            if log.needs_upkeep() { log.upkeep().await } else { Ok(()) }
        };
        block_on(join_all(self.logs[logs.clone()].iter().zip(&mut self.entries[logs]).map(commit)))
            .into_iter()
            .collect()
    }

    fn reopen(&mut self) {
        self.journal = start_journal(&self.disk);
        self.logs = (0..self.logs.len()).map(|number| self.open(number)).collect();
    }

    fn restart(&mut self) {
        self.disk.crash();
        self.reopen();
    }

    fn files(&self) -> Vec<PathBuf> {
        self.disk.files().into_iter().map(|(path, _)| path).filter(|path| path.starts_with("/journals")).collect()
    }

    /// Flips a bit in the journal's block at this distance from its last.
    fn flip(&self, blocks_back: u64, byte: u64) {
        assert!(self.disk.flip_bit(
            &self.files()[0],
            (self.journal.counts().writes - 1 - blocks_back) * BLOCK + byte,
            0
        ));
    }

    /// For each log, whether it has a torn tail, and whether that is damage.
    fn doubts(&self) -> Vec<Option<bool>> {
        self.logs.iter().map(|log| log.torn_tail().map(|cut| cut.is_damage)).collect()
    }

    #[track_caller]
    fn assert_whole(&self) {
        assert!(self.logs.iter().map(read_all).eq(self.entries.iter().cloned()), "the entries differ");
    }
}

#[test]
fn small_commits_of_many_logs_share_one_write_and_outlive_a_crash() {
    let mut core = Core::new(1, 20);
    let before = core.disk.counts().syncs;
    core.commit(0..20, 100).unwrap();
    assert_eq!(core.disk.counts().syncs - before, 1);
    core.assert_whole();
    let open = core.logs[0].segments()[0];
    assert_eq!((open.last_index, open.newest_ms, open.bytes), (3, 1030, core.logs[0].stored_bytes()));
    core.restart();
    core.assert_whole();
    assert_eq!((core.doubts(), core.logs[0].segments()[0]), (vec![None; 20], open));
}

#[test]
fn entries_that_come_alone_are_packed_densely_and_large_ones_are_written_once() {
    let mut core = Core::new(1, 1);
    (0..1_000).for_each(|_| core.commit(0..1, 200).unwrap());
    assert!(core.logs[0].stored_bytes() < 1_000 * 400, "{}", core.logs[0].stored_bytes());
    let before = core.journal.counts();
    core.commit(0..1, 20_000).unwrap();
    assert_eq!(core.journal.counts(), before);
    core.restart();
    core.assert_whole();
}

#[test]
fn idle_log_is_written_out_before_the_ring_comes_round() {
    let mut core = Core::new(1, 2);
    (0..300).for_each(|_| core.commit(1..2, 100).unwrap());
    assert!(core.journal.counts().commits > 280, "{:?}", core.journal.counts());
    core.restart();
    core.assert_whole();
    assert_eq!(core.doubts(), [None; 2]);
}

#[test]
fn power_cut_anywhere_loses_nothing_acknowledged_and_is_never_taken_for_damage() {
    let torn = Cell::new(0);
    for_seeds(150, |seed| {
        let (mut core, mut random) = (Core::new(seed, 5), fastrand::Rng::with_seed(seed));
        add_latency(&core.disk, seed);
        core.disk.crash_after(seed * 3);
        let sizes = [10, 100, 900, 3_000, 3_000, 7_000];
        while core.commit(random.usize(..5)..5, sizes[random.usize(..sizes.len())]).is_ok() {}
        core.restart();
        for (log, entries) in core.logs.iter().zip(&core.entries) {
            assert!(read_all(log).starts_with(entries) && log.torn_tail().is_none_or(|cut| !cut.is_damage));
        }
        torn.set(torn.get() + u32::from(core.doubts().contains(&Some(false))));
    });
    assert!(torn.get() > 10, "only {} cuts tore a write", torn.get());
}

#[test]
fn flipped_bits_and_misdirected_writes_never_cost_an_entry_silently() {
    for_seeds(200, |seed| {
        let (mut core, mut random) = (Core::new(seed, 4), fastrand::Rng::with_seed(seed));
        let mut commit = |core: &mut Core| core.commit(random.usize(..4)..4, random.usize(..2_500)).unwrap();
        (0..seed % 70).for_each(|_| commit(&mut core));
        if seed % 2 == 0 {
            core.disk.set_faults(Faults { misdirected_write: 1.0, ..Faults::default() });
            commit(&mut core);
            core.disk.set_faults(Faults::default());
            (0..seed % 3).for_each(|_| commit(&mut core));
        } else {
            (0..20).for_each(|_| drop(core.disk.flip_random_bit(|path| path.starts_with("/journals"))));
        }
        core.disk.crash();
        for (number, entries) in core.entries.iter().enumerate() {
            let Ok((log, _)) = block_on(Log::open(core.disk.handle(), &place(number), Options::default())) else {
                continue;
            };
            let last = entries.last().unwrap().end();
            let is_in_doubt = log.torn_tail().is_some_and(|cut| cut.last.is_none_or(|end| end.index >= last.index));
            assert!(log.end() == last || is_in_doubt, "log {number} ends at {:?}", log.end());
        }
    });
}

#[test]
fn bad_last_write_puts_every_log_of_the_journal_in_doubt() {
    let mut core = Core::new(1, 3);
    block_on(core.logs[2].rest()).unwrap();
    core.commit(0..1, 100).unwrap();
    core.flip(0, 60);
    core.restart();
    assert_eq!((core.doubts(), core.logs[0].last_index()), (vec![Some(false), Some(false), None], 2));
    core.restart();
    assert_eq!(core.doubts(), [Some(false), Some(false), None], "the doubt outlives the journal");
}

#[test]
fn torn_write_whose_summaries_are_whole_names_its_logs_and_their_ends() {
    let mut core = Core::new(1, 2);
    core.commit(0..1, 5_000).unwrap();
    core.flip(0, BLOCK + 60);
    core.restart();
    assert_eq!(core.doubts(), [Some(false), None]);
    assert_eq!(core.logs[0].torn_tail().unwrap().last, Some(core.entries[0][2].end()));
}

#[test]
fn bad_earlier_write_is_damage_for_all_but_the_logs_that_show_no_gap_after_it() {
    let mut core = Core::new(1, 3);
    core.commit(1..2, 100).unwrap();
    core.commit(1..3, 100).unwrap();
    core.flip(1, 60);
    core.disk.crash();
    let report = block_on(offline::verify(core.disk.handle(), &place(1))).unwrap();
    assert_eq!(
        Vec::from_iter(report.damage.iter().map(|it| (it.cause, &it.file))),
        [(Cause::Journal, &core.files()[0])]
    );
    core.reopen();
    assert_eq!(core.doubts(), [Some(true), Some(true), None]);

    core.disk.crash();
    let plan = block_on(offline::plan_repair(core.disk.handle(), &place(1))).unwrap();
    assert!(plan.loses_data());
    block_on(offline::repair(core.disk.handle(), &plan)).unwrap();
    core.reopen();
    assert_eq!(core.doubts(), [Some(true), Some(false), None]);
}

#[test]
fn missing_or_short_journal_is_damage() {
    for is_missing in [false, true] {
        let mut core = Core::new(1, 1);
        let (disk, path) = (core.disk.handle(), core.files().remove(0));
        block_on(async {
            if is_missing { disk.remove(&path).await } else { disk.open(&path).await?.truncate(0).await }
        })
        .unwrap();
        core.reopen();
        assert_eq!(core.doubts(), [Some(true)]);
    }
}

#[test]
fn replay_brings_back_nothing_that_was_replaced() {
    let mut core = Core::new(1, 1);
    (0..2).for_each(|_| core.commit(0..1, 100).unwrap());
    // Entries 3 and 4 give way to another leader's, and a third leader brings back entry 3 alone.
    let (log, entries) = (&core.logs[0], &mut core.entries[0]);
    for entry in [entry_after(entries[1].end(), 2, 100), entries[2].clone()] {
        log.append(&entry).unwrap();
        block_on(log.flush()).unwrap();
    }
    entries.truncate(3);
    core.restart();
    core.assert_whole();
    assert_eq!(core.doubts(), [None]);
}

#[test]
fn log_that_is_made_again_gets_nothing_of_its_predecessor() {
    let mut core = Core::new(1, 1);
    core.commit(0..1, 100).unwrap();
    block_on(core.logs[0].destroy()).unwrap();
    (core.logs[0], core.entries[0]) = (core.open(0), Vec::new());
    (0..2).for_each(|_| core.commit(0..1, 50).unwrap());
    core.restart();
    core.assert_whole();
}

#[test]
fn vote_is_written_twice_to_the_segment_and_the_commit_index_is_journaled() {
    let mut core = Core::new(1, 1);
    let (log, before) = (core.logs[0].clone(), core.journal.counts());
    log.set_hard_state(HardState { term: 1, vote: 7, commit: 0 });
    add_latency(&core.disk, 1);
    let mut flush = Box::pin(log.flush());
    assert!(poll_once(&mut flush).is_none());
    log.append(&entry_after(log.end(), 1, 100)).unwrap();
    block_on(flush).unwrap();
    assert_eq!(core.journal.counts(), before);
    log.set_hard_state(HardState { term: 1, vote: 7, commit: 3 });
    core.commit(0..1, 100).unwrap();
    assert_eq!(core.journal.counts().commits, before.commits + 1);
    core.restart();
    assert_eq!(core.logs[0].hard_state(), HardState { term: 1, vote: 7, commit: 3 });
}

#[test]
fn failed_journal_write_fails_no_commit_and_a_new_file_takes_over() {
    let mut core = Core::new(1, 3);
    let (old, disk, operations) = (core.files(), core.disk.clone(), Cell::new(0));
    core.disk.set_latency(move |_| {
        let failed_write = if operations.replace(operations.get() + 1) == 0 { 1.0 } else { 0.0 };
        disk.set_faults(Faults { failed_write, ..Faults::default() });
        Box::pin(async {})
    });
    (0..3).for_each(|_| core.commit(0..2, 100).unwrap());
    block_on(pause(100));
    let before = core.journal.counts().commits;
    core.commit(0..3, 100).unwrap();
    assert_eq!((core.disk.counts().injected_faults, core.journal.counts().commits - before), (1, 3));
    assert!(core.files().len() == 1 && core.files() != old);
    core.restart();
    core.assert_whole();
    assert_eq!(core.doubts(), [None; 3]);
}

#[test]
fn log_that_has_failed_keeps_its_commits_while_the_others_go_on() {
    for commits in [0, 200] {
        let mut core = Core::new(1, 2);
        core.disk.set_faults(Faults { failed_write: 1.0, ..Faults::default() });
        core.commit(0..1, 20_000).unwrap_err();
        core.disk.set_faults(Faults::default());
        (0..commits).for_each(|_| core.commit(1..2, 100).unwrap());
        assert!(core.journal.counts().commits > commits * 3 / 4);
        core.logs[0] = core.open(0);
        assert!(read_all(&core.logs[0]).starts_with(&core.entries[0]));
        block_on(pause(100));
        assert_eq!(core.files().len(), 1);
    }
}

#[test]
fn segment_that_hangs_holds_up_no_other_log() {
    let mut core = Core::new(1, 2);
    let hangs = Rc::new(Cell::new(true));
    let hanging = hangs.clone();
    core.disk.set_latency(move |operation| match operation {
        Operation::Write { .. } if hanging.take() => Box::pin(std::future::pending()),
        _ => Box::pin(async {}),
    });
    let stuck = core.logs[0].clone();
    stuck.append(&entry_after(stuck.end(), 1, 20_000)).unwrap();
    let mut flush = Box::pin(stuck.flush());
    assert!(poll_once(&mut flush).is_none() && !hangs.get());
    (0..200).for_each(|_| core.commit(1..2, 100).unwrap());
    core.restart();
    core.assert_whole();
}

#[test]
fn full_disk_stops_neither_a_write_out_nor_a_replay() {
    let mut core = Core::new(1, 2);
    core.disk.set_capacity(Some(0));
    core.commit(0..2, 3_000).unwrap();
    assert_eq!(core.commit(0..1, 200_000), Err(WriteError::Full));
    assert_eq!(block_on(core.logs[0].close()), Err(WriteError::Full));
    core.restart();
    core.assert_whole();
}

#[test]
fn clean_stop_leaves_no_journal_and_an_old_one_stays_until_every_log_has_replayed_it() {
    let mut core = Core::new(1, 2);
    core.disk.crash();
    let (disk, logs) = (core.disk.handle(), [place(0), place(1)]);
    for (number, left) in [(0, 1), (1, 0)] {
        block_on(Log::open(disk.clone(), &place(number), Options::default())).unwrap();
        block_on(async { OldJournals::list(&*disk, &["/".into()]).await?.remove_unneeded(&*disk, &logs).await })
            .unwrap();
        assert_eq!(core.files().len(), left);
    }
    core.reopen();
    (0..3).for_each(|_| core.commit(0..2, 100).unwrap());
    block_on(core.logs[0].close()).unwrap();
    block_on(core.journal.close());
    assert!(core.files().is_empty());
    core.restart();
    core.assert_whole();
}

#[test]
fn offline_commands_see_what_only_the_journal_has_and_change_nothing() {
    let core = Core::new(1, 2);
    core.disk.crash();
    let before = core.disk.counts().operations;
    let source = block_on(offline::Source::of(core.disk.handle(), &[place(0), place(1)]));
    let report = block_on(offline::verify(source.clone(), &place(0))).unwrap();
    assert_eq!((report.end.index, report.damage), (2, vec![]));
    let mut reader = block_on(Reader::open(source, &place(1))).unwrap();
    let items = std::iter::from_fn(|| block_on(reader.next()).unwrap());
    assert!(items.eq(core.entries[1].iter().cloned().map(Item::Entry)));
    assert_eq!(core.disk.counts().operations, before);
}

#[test]
fn newer_journal_is_refused() {
    let core = Core::new(1, 1);
    let path = core.files().remove(0);
    let mut block = core.disk.content(&path).unwrap()[..BLOCK as usize].to_vec();
    block[3] = 2;
    let id = u64::from_str_radix(path.file_stem().unwrap().to_str().unwrap(), 16).unwrap();
    let end = 32 + usize::from(u16::from_le_bytes([block[28], block[29]]));
    let checksum = crc32fast::hash(&[&id.to_le_bytes(), &[0; 8], &block[..4], &block[8..end]].concat());
    block[4..8].copy_from_slice(&checksum.to_le_bytes());
    let file = block_on(core.disk.handle().open(&path)).unwrap();
    block_on(file.write_synced(0, vec![weirline_store::Buffer::padded(&block).freeze()])).unwrap();
    let error = block_on(Log::open(core.disk.handle(), &place(0), Options::default())).err().unwrap();
    assert!(error.to_string().contains("journal has format version 2"), "{error}");
}
