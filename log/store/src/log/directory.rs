//! A log's directory, and what the outcome of each operation in it means for the log: a shortage may pass, and any
//! other failure ends all writing.

use std::cell::{Cell, RefCell};
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::Options;
use crate::error::{is_shortage, optional};
use crate::names::{Name, SegmentId};
use crate::{Disk, WriteError, pool};

pub(super) struct LogDirectory {
    pub disk: Rc<dyn Disk>,
    pub path: PathBuf,
    pub options: Options,
    /// This log's key in the pool.
    key: u64,
    /// The disk's free space when it was last asked, less what the log has taken since.
    pub free_bytes: Cell<u64>,
    /// Why no more is written.
    stopped: RefCell<Option<WriteError>>,
}

impl LogDirectory {
    pub fn new(disk: Rc<dyn Disk>, path: &Path, options: Options) -> LogDirectory {
        let (path, key) = (path.to_owned(), options.pool.next_log());
        LogDirectory { disk, path, options, key, free_bytes: Cell::new(u64::MAX), stopped: RefCell::new(None) }
    }

    pub fn path_of(&self, name: Name) -> PathBuf {
        name.within(&self.path)
    }

    pub fn check(&self) -> Result<(), WriteError> {
        self.stopped.borrow().clone().map_or(Ok(()), Err)
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped.borrow().is_some()
    }

    pub fn mark_closed(&self) {
        self.stopped.borrow_mut().get_or_insert(WriteError::Closed);
    }

    /// Stops all writing: after a failed write or sync, nothing says what the disk holds.
    pub fn poison(&self, cause: impl std::fmt::Display) -> WriteError {
        let error = WriteError::Failed(format!("the log in {} has failed: {cause}", self.path.display()));
        self.stopped.borrow_mut().get_or_insert(error).clone()
    }

    /// The outcome of taking space or a descriptor, which may be tried again if there was none.
    pub fn acquired<T>(&self, result: io::Result<T>) -> Result<T, WriteError> {
        result.map_err(|error| {
            if !is_shortage(&error) {
                return self.poison(error);
            }
            self.free_bytes.set(0);
            WriteError::Full
        })
    }

    /// The outcome of a write or a sync, which is never tried again.
    pub fn synced<T>(&self, result: io::Result<T>) -> Result<T, WriteError> {
        result.map_err(|error| self.poison(error))
    }

    pub async fn look_at_free_space(&self) -> Result<u64, WriteError> {
        let free_bytes = match self.disk.capabilities().reports_free_space {
            true => self.acquired(self.disk.free_bytes(&self.path).await)?,
            false => u64::MAX,
        };
        self.note_free_space(free_bytes);
        Ok(self.free_bytes.get())
    }

    pub fn note_free_space(&self, free_bytes: u64) {
        self.free_bytes.set(free_bytes.max(self.options.hoped_free_bytes));
    }

    /// Deletes files that no manifest names. The next opening deletes any that a crash brings back.
    pub async fn delete(&self, names: impl IntoIterator<Item = Name>) -> Result<(), WriteError> {
        for name in names {
            if let Name::Segment(id) = name {
                self.forget_readers(|cached| cached == id);
                self.acquired(optional(self.disk.remove(&self.path_of(Name::Index(id))).await))?;
            }
            self.acquired(optional(self.disk.remove(&self.path_of(name)).await))?;
        }
        Ok(())
    }

    /// Gives back the space of a file beyond `bytes`.
    pub async fn trim(&self, name: Name, bytes: u64) -> Result<(), WriteError> {
        if let Some(file) = self.acquired(optional(self.disk.open(&self.path_of(name)).await))?
            && self.acquired(file.size().await)? > bytes
        {
            self.acquired(file.truncate(bytes).await)?;
            self.synced(file.sync().await)?;
        }
        Ok(())
    }

    /// What the pool keeps open of a segment.
    pub fn with_reader<T>(&self, id: SegmentId, visit: impl FnOnce(&mut pool::Reader) -> T) -> T {
        self.options.pool.with_reader(self.key, id, visit)
    }

    pub fn forget_readers(&self, is_forgotten: impl Fn(SegmentId) -> bool) {
        self.options.pool.forget(self.key, is_forgotten);
    }
}

impl Drop for LogDirectory {
    fn drop(&mut self) {
        self.forget_readers(|_| true);
    }
}
