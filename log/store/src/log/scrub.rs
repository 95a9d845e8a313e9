//! The slow check of everything that a log has stored, a bounded step at a time. The caller sets the pace.
//!
//! It repairs by itself what needs no peer: indexes, one of two copies, and bad bytes that cost no entry.

use std::cell::Cell;
use std::io;
use std::rc::Rc;

use futures_util::lock::Mutex;

use super::catalog_store::CatalogStore;
use super::checkpoints::Checkpoints;
use super::directory::LogDirectory;
use super::repair::Repairer;
use crate::names::Name;
use crate::survey::Survey;
use crate::{OpenError, ReadError, files, index};

/// The outcome of one step. What it found is in [`crate::Log::damage`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Scrubbed {
    pub bytes: u64,
    /// The step reached the end of the log. The next starts again from the beginning.
    pub finished_pass: bool,
}

pub(super) struct Scrubber {
    pub directory: Rc<LogDirectory>,
    pub catalog: Rc<CatalogStore>,
    pub checkpoints: Rc<Checkpoints>,
    pub repairer: Rc<Repairer>,
    pub surveying: Rc<Mutex<()>>,
    pub progress: Progress,
}

#[derive(Default)]
pub(super) struct Progress {
    next_number: Cell<u64>,
    survey: Cell<Option<Box<Survey>>>,
}

impl Scrubber {
    pub async fn step(&self, max_bytes: usize) -> Result<Scrubbed, ReadError> {
        let surveying = self.surveying.lock().await;
        let Some(mut survey) = self.survey_to_continue() else {
            self.check_small_files().await?;
            return Ok(Scrubbed { bytes: 0, finished_pass: true });
        };
        let bytes = survey.step(&*self.directory.disk, &self.directory.path, max_bytes as u64).await?;
        if !survey.is_done() {
            self.progress.survey.set(Some(survey));
            return Ok(Scrubbed { bytes, finished_pass: false });
        }
        let extent = survey.extent.clone();
        self.progress.next_number.set(if extent.sealed { extent.id.number + 1 } else { u64::MAX });
        let index = match extent.sealed {
            true => files::read_whole(&*self.directory.disk, &self.directory.path_of(Name::Index(extent.id))).await?,
            false => None,
        };
        let has_index = index.is_some_and(|file| index::from_file(&file, extent.salt, extent.bytes).is_some());
        let is_harmless = !survey.damage.is_empty() && survey.damage.iter().all(|damage| damage.entries.is_empty());
        self.catalog.take_in(*survey, !has_index);
        drop(surveying);
        if is_harmless && let Err(error) = self.repairer.repair(&[]).await {
            tracing::warn!(directory = %self.directory.path.display(), %error, "a damaged segment was not rewritten");
        }
        Ok(Scrubbed { bytes, finished_pass: false })
    }

    /// `None` once every segment has been checked.
    fn survey_to_continue(&self) -> Option<Box<Survey>> {
        let catalog = self.catalog.get();
        if let Some(survey) = self.progress.survey.take().filter(|survey| catalog.find(survey.extent.id).is_some()) {
            return Some(survey);
        }
        let at = catalog.segments.partition_point(|segment| segment.id.number < self.progress.next_number.get());
        if at == catalog.segments.len() {
            self.progress.next_number.set(0);
            return None;
        }
        Some(Box::new(Survey::new(catalog.extent(at))))
    }

    async fn check_small_files(&self) -> io::Result<()> {
        let to_io = |error| match error {
            OpenError::Io(error) => error,
            other => io::Error::other(other),
        };
        // Damage to the checkpoint is recorded by the reading.
        let _ = self.checkpoints.load().await.map_err(to_io)?;
        self.catalog.check_manifests().await.map_err(to_io)
    }
}
