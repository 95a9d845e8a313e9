//! This core's journals, one for each data directory, and the replay of those that a crash has left.

use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use weirline_core::{Core, Report};
use weirline_store::{Journal, JournalOptions, Replays};

pub(crate) struct Journals {
    core: Rc<Core>,
    replays: Replays,
    /// In the order of the data directories.
    journals: Vec<Journal>,
}

impl Journals {
    pub fn new(core: &Rc<Core>, bytes: u64) -> Journals {
        let (data_dirs, reserve_bytes) = (&core.settings.data_dirs, core.settings.raft.reserve_bytes);
        let replays = Replays::new(data_dirs);
        let journal = |data_dir: &PathBuf| {
            let options =
                JournalOptions { bytes, reserve_bytes, seed: core.runtime.random(), replays: replays.clone() };
            Journal::new(core.disk.clone(), data_dir, options)
        };
        Journals { core: core.clone(), journals: data_dirs.iter().map(journal).collect(), replays }
    }

    pub fn of_directory(&self, number: usize) -> Journal {
        self.journals[number].clone()
    }

    /// Runs the journals, and has what the old ones hold for `crashed` at hand while `opening` runs.
    pub async fn start(&self, crashed: &[PathBuf], opening: impl Future<Output = ()>) {
        for journal in self.journals.clone() {
            let runtime = self.core.runtime.clone();
            let pause = move |time: Duration| if time.is_zero() { runtime.yield_now() } else { runtime.sleep(time) };
            self.core.runtime.spawn(async move { journal.run(pause).await });
        }
        self.replays.read_ahead(&*self.core.disk, crashed).await;
        opening.await;
        self.replays.clear();
    }

    pub async fn close(&self) {
        for journal in &self.journals {
            journal.close().await;
        }
    }

    pub fn report(&self, out: &mut Report) {
        let counts = || self.journals.iter().map(Journal::counts);
        out.counter("journal_writes", "Synced writes of the journals").add(counts().map(|it| it.writes).sum());
        out.counter("journal_commits", "Small commits that shared those writes")
            .add(counts().map(|it| it.commits).sum());
    }
}
