//! The backups that are running, and what each has yet to copy. Retention and compaction leave that alone.
//!
//! A backup that stops reporting lapses. One that then misses events notices, so no copy is wrong because of a lapse.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weirline_record::Offset;
use weirline_replica::GroupId;

use crate::{Outcome, Refusal};

pub const BACKUPS_AT_ONCE: usize = 64;

/// The first offset that a backup has yet to copy, in each partition that it has not finished.
pub type Uncopied = BTreeMap<GroupId, Offset>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Running {
    reports: u64,
    /// `None` stands for everything.
    uncopied: Option<Uncopied>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Backups {
    running: BTreeMap<u64, Running>,
    /// When a backup was last stored whole.
    pub last_stored_ms: Option<u64>,
}

/// Each may be repeated.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum BackupStep {
    /// Without `uncopied` it needs everything, and with none left it is over.
    Report { backup: u64, uncopied: Option<Uncopied> },
    /// It is over, and whole.
    Stored { backup: u64, time_ms: u64 },
    /// Ends a backup, unless it has reported since.
    Lapse { backup: u64, reports: u64 },
}

impl Backups {
    /// Each, with the number of its reports.
    pub fn running(&self) -> impl Iterator<Item = (u64, u64)> {
        self.running.iter().map(|(&backup, running)| (backup, running.reports))
    }

    pub(crate) fn needs(&self, group: GroupId) -> Option<Offset> {
        let needed = |running: &Running| match &running.uncopied {
            Some(uncopied) => uncopied.get(&group).copied(),
            None => Some(Offset(0)),
        };
        self.running.values().filter_map(needed).min()
    }

    pub(crate) fn apply(&mut self, step: BackupStep) -> Result<Outcome, Refusal> {
        match step {
            BackupStep::Report { backup, uncopied: Some(none) } if none.is_empty() => _ = self.running.remove(&backup),
            BackupStep::Report { backup, uncopied } => {
                if self.running.len() >= BACKUPS_AT_ONCE && !self.running.contains_key(&backup) {
                    return Err(Refusal::TooManyBackups);
                }
                let running = self.running.entry(backup).or_default();
                *running = Running { reports: running.reports + 1, uncopied };
            }
            BackupStep::Stored { backup, time_ms } => {
                self.running.remove(&backup);
                self.last_stored_ms = Some(time_ms);
            }
            BackupStep::Lapse { backup, reports } => {
                self.running.retain(|&id, it| (id, it.reports) != (backup, reports))
            }
        }
        Ok(Outcome::Done)
    }
}
