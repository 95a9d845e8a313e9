//! The catalog in memory, and the manifests that make changes to it durable.
//!
//! A file is durable before a manifest names it, and is deleted only after a manifest has stopped naming it.

use std::cell::{Cell, Ref, RefCell, RefMut};
use std::rc::Rc;

use futures_util::lock::Mutex;

use super::directory::LogDirectory;
use crate::catalog::{Catalog, Extent, Spare};
use crate::names::SegmentId;
use crate::survey::Survey;
use crate::{OpenError, WriteError, manifest};

pub(super) struct CatalogStore {
    directory: Rc<LogDirectory>,
    catalog: RefCell<Catalog>,
    /// The manifest to overwrite first.
    first_manifest: Cell<usize>,
    random: RefCell<fastrand::Rng>,
    /// Covers the manifest and the set of files.
    pub keeping: Mutex<()>,
}

impl CatalogStore {
    pub fn new(directory: Rc<LogDirectory>, catalog: Catalog) -> CatalogStore {
        CatalogStore {
            random: RefCell::new(fastrand::Rng::with_seed(directory.options.seed)),
            directory,
            catalog: RefCell::new(catalog),
            first_manifest: Cell::new(0),
            keeping: Mutex::new(()),
        }
    }

    pub fn get(&self) -> Ref<'_, Catalog> {
        self.catalog.borrow()
    }

    /// For what recovery can work out without a manifest.
    pub fn get_mut(&self) -> RefMut<'_, Catalog> {
        self.catalog.borrow_mut()
    }

    pub fn extent_of(&self, id: SegmentId) -> Option<Extent> {
        let catalog = self.get();
        catalog.find(id).map(|at| catalog.extent(at))
    }

    pub fn new_segment(&self) -> Spare {
        let id = SegmentId { number: self.get().next_number, revision: 0 };
        Spare { id, salt: self.new_salt() }
    }

    pub fn new_salt(&self) -> u64 {
        self.random.borrow_mut().u64(..) ^ self.get().generation
    }

    /// Writes a manifest with `change`, and then makes the change in memory. Writes may end meanwhile, so `change` runs
    /// twice and must not depend on them. Needs the `keeping` lock.
    pub async fn commit(&self, change: impl Fn(&mut Catalog)) -> Result<(), WriteError> {
        let directory = &*self.directory;
        directory.check()?;
        self.get_mut().generation += 1;
        let encoded = {
            let mut next = self.get().clone();
            change(&mut next);
            manifest::encode(&next)
        };
        let abandoned = PoisonUnlessEnded(directory);
        let result = manifest::write(&*directory.disk, &directory.path, encoded, self.first_manifest.get()).await;
        std::mem::forget(abandoned);
        directory.acquired(result)?;
        change(&mut self.get_mut());
        Ok(())
    }

    /// Writes the manifests anew unless both are good and up to date.
    pub async fn check_manifests(&self) -> Result<(), OpenError> {
        let _keeping = self.keeping.lock().await;
        if self.directory.is_stopped() {
            return Ok(());
        }
        let stored = manifest::read(&*self.directory.disk, &self.directory.path).await?;
        let generation = self.get().generation;
        if stored.as_ref().is_none_or(|stored| stored.behind.is_some() || stored.catalog.generation != generation) {
            self.first_manifest.set(stored.and_then(|stored| stored.behind).unwrap_or(0));
            self.commit(|_| {}).await.map_err(std::io::Error::other)?;
        }
        Ok(())
    }

    /// Records what a survey found, as far as it is still true.
    pub fn take_in(&self, survey: Survey, replaces_index: bool) {
        let catalog = &mut *self.get_mut();
        let Some(at) = catalog.find(survey.extent.id) else { return };
        if !survey.extent.sealed && survey.extent.truncations != catalog.truncations {
            return;
        }
        let end = catalog.end_of(at);
        let segment = &mut catalog.segments[at];
        // Damage in what was written after the survey began is not its to clear.
        segment.damage.retain(|damage| !survey.extent.sealed && damage.entries.start > survey.extent.end.index);
        segment.damage.splice(..0, survey.damage);
        if survey.extent.sealed {
            if replaces_index {
                segment.points = Some(Rc::new(survey.points));
            }
            if end != survey.extent.end {
                segment.truncate(end);
            }
        }
    }
}

/// A manifest write that is dropped midway may still reach the disk, after a later one.
struct PoisonUnlessEnded<'a>(&'a LogDirectory);

impl Drop for PoisonUnlessEnded<'_> {
    fn drop(&mut self) {
        self.0.poison("a manifest write was abandoned before it ended");
    }
}
