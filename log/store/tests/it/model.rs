//! Random use of a log, as Raft would make, checked against a list of entries.

use std::cell::RefCell;

use bytes::Bytes;
use futures_util::future::join4;
use weirline_record::Offset;
use weirline_store::sim::{Faults, SimDisk};
use weirline_store::{
    ALIGNED_ENTRY_BYTES, Checkpoint, Entry, HardState, Log, LogPosition, Options, ReadError, Recovery, WriteError,
};

use crate::support::*;

/// The log at one moment. Entries that retention has dropped stay in the list.
#[derive(Clone, Default)]
struct Moment {
    start: LogPosition,
    entries: Vec<Entry>,
    hard_state: HardState,
}

impl Moment {
    fn end(&self) -> LogPosition {
        self.entries.last().map_or(self.start, Entry::end)
    }

    fn after(&self, index: u64) -> &[Entry] {
        &self.entries[(index - self.start.index) as usize..]
    }

    fn term(&self, index: u64) -> Option<u64> {
        let entry = self.entries.iter().find(|entry| entry.index == index);
        entry.map(|entry| entry.term).or((index == self.start.index).then_some(self.start.term))
    }
}

pub struct Model {
    random: fastrand::Rng,
    /// The last acknowledged moment, then each since. A crash may leave any of them.
    moments: Vec<Moment>,
    /// Terms are never used twice, even if a crash forgets them.
    highest_term: u64,
    may_drop_through: u64,
    durable_checkpoint: u64,
}

fn state_at(index: u64) -> Bytes {
    format!("state at {index}").into()
}

impl Model {
    pub fn new(seed: u64) -> Model {
        let random = fastrand::Rng::with_seed(seed);
        Model { random, moments: vec![Moment::default()], highest_term: 0, may_drop_through: 0, durable_checkpoint: 0 }
    }

    fn now(&self) -> &Moment {
        self.moments.last().unwrap()
    }

    fn change(&mut self, change: impl FnOnce(&mut Moment)) {
        let mut moment = self.now().clone();
        change(&mut moment);
        self.moments.push(moment);
    }

    fn acknowledge(&mut self, moments: usize) {
        self.moments.drain(..moments - 1);
    }

    fn elect(&mut self, log: &Log) {
        self.highest_term += 1;
        let hard_state = HardState { term: self.highest_term, vote: self.random.u64(..4), ..self.now().hard_state };
        self.change(|moment| moment.hard_state = hard_state);
        log.set_hard_state(hard_state);
    }

    /// A change in memory: an append, a new leader's truncation, or a commit.
    pub fn edit(&mut self, log: &Log) -> Result<(), WriteError> {
        let (mut end, commit) = (self.now().end(), self.now().hard_state.commit.max(log.checkpoint_index()));
        let choice = self.random.u8(..10);
        if choice == 0 || self.now().hard_state.term < self.highest_term.max(1) {
            self.elect(log);
            let kept = self.random.u64(commit..=end.index);
            if let Some(first_lost) = self.now().after(kept).first() {
                end = LogPosition { index: kept, term: 0, offset: first_lost.offset };
            }
        } else if choice < 3 {
            let hard_state = HardState { commit: self.random.u64(commit..=end.index), ..self.now().hard_state };
            self.change(|moment| moment.hard_state = hard_state);
            log.set_hard_state(hard_state);
            return Ok(());
        }
        let bytes =
            [0, 40, 900, 3700, 4096, 9000][self.random.usize(..6)] + self.random.usize(..2) * self.random.usize(..99);
        let bytes = if self.random.u8(..40) == 0 { bytes + ALIGNED_ENTRY_BYTES } else { bytes };
        let (events, timestamp_ms) = (self.random.u32(..4), 10 * end.index + self.random.u64(1..50));
        let entry = Entry { events, timestamp_ms, ..entry_after(end, self.highest_term, bytes) };
        log.append(&entry)?;
        self.change(|moment| {
            moment.entries.truncate((end.index - moment.start.index) as usize);
            moment.entries.push(entry);
        });
        Ok(())
    }

    /// One step of any kind.
    pub async fn step(&mut self, log: &Log) -> Result<(), WriteError> {
        let commit = self.now().hard_state.commit;
        match self.random.u8(..40) {
            0..20 => self.edit(log)?,
            20..29 => log.flush().await.map(|()| self.acknowledge(self.moments.len()))?,
            29..33 => log.upkeep().await?,
            33 | 34 => log.checkpoint(commit, state_at(commit)),
            35 | 36 => {
                self.may_drop_through = self.may_drop_through.max(commit);
                log.drop_through(commit).await?;
            }
            37 => log.roll().await?,
            38 => log.rest().await.map(|()| self.acknowledge(self.moments.len()))?,
            _ if self.random.bool() => {
                self.elect(log);
                let end = self.now().end();
                let start = LogPosition { index: end.index + 9, term: self.highest_term, offset: end.offset + 30 };
                let hard_state = HardState { commit: start.index, ..self.now().hard_state };
                self.change(|moment| *moment = Moment { start, entries: Vec::new(), hard_state });
                log.set_hard_state(hard_state);
                log.reset(start, state_at(start.index)).await?;
                self.acknowledge(self.moments.len());
            }
            _ => log.settle_torn_tail().await?,
        }
        self.durable_checkpoint = log.checkpoint_index();
        Ok(())
    }

    /// Checks that a reopened log is one of the moments that a crash may leave, and goes on from it.
    pub fn recovered(&mut self, log: &Log, recovery: &Recovery) {
        assert_eq!((log.damage(), log.torn_tail().and_then(|cut| cut.damage())), (vec![], None));
        let found = self
            .moments
            .iter()
            .rev()
            .find(|moment| moment.end() == log.end() && moment.start.index <= log.base().index);
        let mut moment = found.unwrap_or_else(|| panic!("the log ends at {:?}, which it never did", log.end())).clone();
        assert!(log.base().index <= self.may_drop_through.max(moment.start.index), "too much was dropped");
        let hard_state = log.hard_state();
        let same_vote =
            |moment: &Moment| (moment.hard_state.term, moment.hard_state.vote) == (hard_state.term, hard_state.vote);
        assert!(self.moments.iter().any(same_vote), "{hard_state:?} is not acknowledged or later");
        assert!(hard_state.term >= log.end().term && hard_state.commit <= log.last_index());
        let checkpoint = recovery.checkpoint.clone().unwrap();
        let index = checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.index);
        assert!(index >= self.durable_checkpoint.max(log.base().index) && index <= log.last_index());
        assert!(checkpoint.is_none_or(|checkpoint| checkpoint == Checkpoint { index, state: state_at(index) }));
        let commit = hard_state.commit.max(index);
        if let Some(term) = self.now().term(commit) {
            assert_eq!(log.term(commit), Some(term), "the stored commit covers an entry that was replaced");
        }
        moment.hard_state = HardState { commit, ..hard_state };
        self.moments = vec![moment];
        self.compare(log);
    }

    /// Checks every way of reading against the list.
    pub fn compare(&mut self, log: &Log) {
        let (base, end) = (log.base(), self.now().end());
        let entries = self.now().after(base.index).to_vec();
        assert_eq!(log.end(), end);
        assert!(read_all(log) == entries, "the entries differ");
        assert!(entries.iter().all(|entry| log.term(entry.index) == Some(entry.term)));
        assert_eq!((log.term(base.index), log.term(end.index + 1)), (Some(base.term), None));
        for _ in 0..3 {
            let from = Offset(self.random.u64(base.offset.0..=end.offset.0));
            let through = self.random.u64(base.index..=end.index + 1);
            let is_wanted = |entry: &&Entry| entry.events > 0 && entry.end_offset() > from && entry.index <= through;
            let found = block_on(log.read_from(from, through, usize::MAX)).unwrap();
            assert!(found.iter().eq(entries.iter().filter(is_wanted)), "reading from {from} through {through} differs");
            let time_ms = self.random.u64(10 * base.index..10 * end.index + 60);
            let first = entries.iter().find(|entry| entry.events > 0 && entry.timestamp_ms >= time_ms);
            assert_eq!(block_on(log.offset_at_time(time_ms)).unwrap(), first.map_or(end.offset, |entry| entry.offset));
        }
    }
}

/// Runs `body` for each seed, and names the one that fails.
pub fn for_seeds(count: u64, body: impl Fn(u64)) {
    let count = std::env::var("WEIRLINE_STORE_SEEDS").map_or(count, |count| count.parse().unwrap());
    for seed in 0..count {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| body(seed)));
        assert!(outcome.is_ok(), "seed {seed} failed");
    }
}

fn start(seed: u64) -> (SimDisk, Options, Log, Model) {
    let (disk, options) =
        (SimDisk::new(seed), Options { seed, ..options([16 << 10, 48 << 10, 300 << 10][seed as usize % 3]) });
    let options = if seed % 2 == 1 { journaled(options) } else { options };
    let (log, _) = open(&disk, &options).unwrap();
    (disk, options, log, Model::new(seed))
}

#[test]
fn log_follows_the_model_through_crashes_failures_and_a_full_disk() {
    for_seeds(150, |seed| {
        let (disk, options, mut log, mut model) = start(seed);
        let mut random = fastrand::Rng::with_seed(!seed);
        for _ in 0..6 {
            match random.u8(..4) {
                0 => disk.set_faults(Faults { failed_write: 0.02, failed_sync: 0.02, ..Faults::default() }),
                1 => disk.set_capacity(Some(disk.used_bytes() + random.u64(..80_000))),
                _ => disk.crash_after(random.u64(..150)),
            }
            for _ in 0..80 {
                match block_on(model.step(&log)) {
                    Ok(()) => {}
                    Err(WriteError::Failed(_)) => break,
                    // A reset that found no room did not happen, so the model has to start again from the disk.
                    Err(WriteError::Full) if log.end() != model.now().end() => break,
                    Err(WriteError::Full) => disk.set_capacity(Some(disk.used_bytes() + random.u64(..80_000))),
                    Err(error) => panic!("{error}"),
                }
            }
            if log.fault().is_none() && log.end() == model.now().end() {
                model.compare(&log);
            }
            disk.set_faults(Faults::default());
            disk.set_capacity(None);
            disk.crash();
            let recovery;
            (log, recovery) = open(&disk, &options).unwrap();
            model.recovered(&log, &recovery);
        }
    });
}

#[test]
fn appends_reads_upkeep_and_scrubbing_run_beside_a_flush() {
    for_seeds(72, |seed| {
        let (disk, options, log, model) = start(seed);
        add_latency(&disk, seed);
        disk.crash_after(100 + seed * 7 % 400);
        let model = RefCell::new(model);
        let running = || disk.crashes() == 0;
        let editing = async {
            while running() && model.borrow_mut().edit(&log).is_ok() {
                pause(6).await;
            }
        };
        let flushing = async {
            while running() {
                let moments = model.borrow().moments.len();
                if log.flush().await.is_ok() {
                    model.borrow_mut().acknowledge(moments);
                }
                pause(1).await;
            }
        };
        let keeping = async {
            while running() {
                let commit = model.borrow().now().hard_state.commit;
                if log.wants_checkpoint(commit) {
                    log.checkpoint(commit, state_at(commit));
                }
                model.borrow_mut().may_drop_through = commit.saturating_sub(10);
                let outcomes = [log.upkeep().await, log.drop_through(commit.saturating_sub(10)).await];
                assert!(outcomes.iter().all(Result::is_ok) || !running(), "{outcomes:?}");
                assert!(log.scrub(30_000).await.is_ok() || !running());
                pause(1).await;
            }
        };
        let reading = async {
            while running() {
                let first = log.first_index().max(log.last_index().saturating_sub(20));
                match log.read(first..u64::MAX, 50_000).await {
                    Ok(found) => assert!(found.is_empty() || model.borrow().now().after(first - 1).starts_with(&found)),
                    Err(ReadError::BelowStart(base)) => assert!(base.index >= first),
                    Err(error) => assert!(!running(), "{error}"),
                }
                assert_eq!(log.damage(), []);
                pause(9).await;
            }
        };
        block_on(join4(editing, flushing, keeping, reading));
        let (log, recovery) = open(&disk, &options).unwrap();
        model.borrow_mut().recovered(&log, &recovery);
    });
}

#[test]
fn flipped_bits_are_found_and_repaired_wherever_they_fall() {
    for_seeds(120, |seed| {
        let (disk, options, log, mut model) = start(seed);
        for _ in 0..120 {
            block_on(model.step(&log)).unwrap();
        }
        block_on(log.flush()).unwrap();
        // Two more writes, so that nothing of the above is in the last one.
        model.elect(&log);
        block_on(log.flush()).unwrap();
        disk.crash();
        let flipped = disk.flip_random_bit(|_| true).unwrap();
        let (log, recovery) = open(&disk, &options).unwrap_or_else(|error| panic!("{flipped:?}: {error}"));
        assert_eq!((log.end(), log.hard_state().term), (model.now().end(), model.highest_term), "{flipped:?}");
        assert!(recovery.checkpoint.is_ok());
        scrub_all(&log);
        let lost: Vec<u64> = log.damage().into_iter().flat_map(|damage| damage.entries).collect();
        assert!(lost.len() <= 1, "one bit at {flipped:?} cost the entries {lost:?}");
        block_on(log.repair(&model.now().entries)).unwrap();
        block_on(log.close()).unwrap();
        model.compare(&log);
        assert_eq!(block_on(weirline_store::offline::verify(disk.handle(), directory())).unwrap().damage, []);
    });
}

#[test]
fn misdirected_write_never_loses_an_entry_silently() {
    for_seeds(150, |seed| {
        let mut fixture = Fixture::with(SimDisk::new(seed), options(40 << 10));
        fixture.commit_many(1 + seed as usize % 9, 1, 5000);
        fixture.disk.set_faults(Faults { misdirected_write: 1.0, ..Faults::default() });
        let (before, stray) = (fixture.disk.counts().writes, 1 + seed as usize % 2 * 5000);
        fixture.commit(1, stray);
        assert_eq!(fixture.disk.counts().writes, before + 1);
        fixture.disk.set_faults(Faults::default());
        fixture.commit_many(seed as usize % 4 / 2, 1, 5000);
        fixture.restart();
        let kept = fixture.log.last_index() as usize;
        assert!(
            kept == fixture.entries.len() || fixture.log.torn_tail().is_some(),
            "entries after {kept} went silently"
        );
        fixture.entries.truncate(kept);
        scrub_all(&fixture.log);
        fixture.repair();
        fixture.assert_sound();
    });
}
