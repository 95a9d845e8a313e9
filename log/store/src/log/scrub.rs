//! The slow check of everything that a log has stored, a bounded step at a time. The caller sets the pace.
//!
//! It mends by itself what needs no peer: indexes, one of two copies, and bad bytes that cost no entry.

use std::io;

use super::Log;
use crate::names::Name;
use crate::survey::Survey;
use crate::{OpenError, ReadError, files, index, manifest};

/// The outcome of one step. What it found is in [`Log::damage`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Scrubbed {
    pub bytes: u64,
    /// The step reached the end of the log. The next starts again from the beginning.
    pub finished_pass: bool,
}

#[derive(Default)]
pub(super) struct Progress {
    next_number: u64,
    survey: Option<Box<Survey>>,
}

impl Log {
    /// Checks about `max_bytes` more of the log, within one segment.
    pub async fn scrub(&self, max_bytes: usize) -> Result<Scrubbed, ReadError> {
        let surveying = self.0.surveying.lock().await;
        let Some(mut survey) = self.survey_to_continue() else {
            self.check_small_files().await?;
            return Ok(Scrubbed { bytes: 0, finished_pass: true });
        };
        let bytes = survey.step(self.disk(), &self.0.directory, max_bytes as u64).await?;
        if !survey.is_done() {
            self.state_mut().scrub.survey = Some(survey);
            return Ok(Scrubbed { bytes, finished_pass: false });
        }
        let extent = survey.extent.clone();
        self.state_mut().scrub.next_number = if extent.sealed { extent.id.number + 1 } else { u64::MAX };
        let index = match extent.sealed {
            true => files::read_whole(self.disk(), &self.path(Name::Index(extent.id))).await?,
            false => None,
        };
        let has_index = index.is_some_and(|file| index::from_file(&file, extent.salt, extent.bytes).is_some());
        let is_harmless = !survey.damage.is_empty() && survey.damage.iter().all(|damage| damage.entries.is_empty());
        self.take_in(*survey, !has_index);
        drop(surveying);
        if is_harmless && let Err(error) = self.mend(&[]).await {
            tracing::warn!(directory = %self.0.directory.display(), %error, "a damaged segment was not rewritten");
        }
        Ok(Scrubbed { bytes, finished_pass: false })
    }

    /// `None` once every segment has been checked.
    fn survey_to_continue(&self) -> Option<Box<Survey>> {
        let state = &mut *self.state_mut();
        let catalog = &state.catalog;
        if let Some(survey) = state.scrub.survey.take().filter(|survey| catalog.find(survey.extent.id).is_some()) {
            return Some(survey);
        }
        let at = catalog.segments.partition_point(|segment| segment.id.number < state.scrub.next_number);
        if at == catalog.segments.len() {
            state.scrub.next_number = 0;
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
        let _ = self.load_checkpoint().await.map_err(to_io)?;
        let _keeping = self.0.keeping.lock().await;
        if self.state().stopped.is_some() {
            return Ok(());
        }
        let stored = manifest::read(self.disk(), &self.0.directory).await.map_err(to_io)?;
        let generation = self.state().catalog.generation;
        if stored.as_ref().is_none_or(|stored| stored.behind.is_some() || stored.catalog.generation != generation) {
            self.state_mut().first_manifest = stored.and_then(|stored| stored.behind).unwrap_or(0);
            self.commit(|_| {}).await.map_err(io::Error::other)?;
        }
        Ok(())
    }
}
