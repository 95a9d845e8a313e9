//! The simulated directories. A change of names is seen at once, but is safe only after its directory is synced.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::content::Content;
use crate::DirectoryEntry;

pub(super) type File = Rc<RefCell<Content>>;

/// Names that change together: each is bound to a file, or taken away.
type Change = Vec<(String, Option<File>)>;

#[derive(Default)]
pub(super) struct Directory {
    pub current: BTreeMap<String, File>,
    durable: BTreeMap<String, File>,
    unsynced: Vec<Change>,
}

fn apply(names: &mut BTreeMap<String, File>, change: Change) {
    for (name, file) in change {
        match file {
            Some(file) => names.insert(name, file),
            None => names.remove(&name),
        };
    }
}

impl Directory {
    pub fn change(&mut self, change: Change) {
        apply(&mut self.current, change.clone());
        self.unsynced.push(change);
    }

    pub fn sync(&mut self) {
        self.unsynced.drain(..).for_each(|change| apply(&mut self.durable, change));
    }
}

#[derive(Default)]
pub(super) struct Tree {
    directories: BTreeMap<PathBuf, Directory>,
    /// Directories whose removal is not yet synced.
    removed: Vec<(PathBuf, Directory)>,
}

pub(super) fn not_found(path: &Path) -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, format!("{} does not exist", path.display()))
}

/// `.` and the empty path are one directory.
fn plain(path: &Path) -> &Path {
    path.strip_prefix(".").unwrap_or(path)
}

impl Tree {
    /// Every file as it is now, under a name that is safe.
    pub fn snapshot(&self) -> Tree {
        let copy = |directory: &Directory| {
            let files = directory.current.iter().map(|(name, file)| (name.clone(), Rc::new(RefCell::clone(file))));
            let current = BTreeMap::from_iter(files);
            Directory { durable: current.clone(), current, unsynced: Vec::new() }
        };
        let directories = self.directories.iter().map(|(path, directory)| (path.clone(), copy(directory))).collect();
        Tree { directories, removed: Vec::new() }
    }

    pub fn create_directory(&mut self, path: &Path) {
        self.removed.retain(|(removed, _)| !plain(path).starts_with(removed));
        for ancestor in plain(path).ancestors() {
            self.directories.entry(ancestor.to_owned()).or_default();
        }
    }

    pub fn remove_directory(&mut self, path: &Path) -> io::Result<()> {
        if !self.list(path)?.is_empty() {
            return Err(io::ErrorKind::DirectoryNotEmpty.into());
        }
        self.removed.extend(self.directories.remove_entry(plain(path)));
        Ok(())
    }

    pub fn sync_directory(&mut self, path: &Path) -> io::Result<()> {
        self.directories.get_mut(plain(path)).ok_or_else(|| not_found(path))?.sync();
        self.removed.retain(|(removed, _)| !removed.starts_with(plain(path)));
        Ok(())
    }

    /// The directory that holds `path`, and the name in it.
    pub fn parent(&mut self, path: &Path) -> io::Result<(&mut Directory, String)> {
        let directory = plain(path).parent().and_then(|parent| self.directories.get_mut(parent));
        let name = path.file_name().map(|name| name.to_string_lossy().into_owned());
        directory.zip(name).ok_or_else(|| not_found(path))
    }

    pub fn file(&mut self, path: &Path) -> io::Result<File> {
        let (directory, name) = self.parent(path)?;
        directory.current.get(&name).cloned().ok_or_else(|| not_found(path))
    }

    pub fn list(&self, path: &Path) -> io::Result<Vec<DirectoryEntry>> {
        let path = plain(path);
        let files = self.directories.get(path).ok_or_else(|| not_found(path))?.current.iter();
        let files = files.map(|(name, file)| DirectoryEntry {
            name: name.clone(),
            is_directory: false,
            bytes: file.borrow().size(),
        });
        let below = self
            .directories
            .range(path.to_owned()..)
            .map(|(below, _)| below)
            .take_while(|below| below.starts_with(path));
        let names = below.filter(|below| below.parent() == Some(path)).filter_map(|child| child.file_name());
        let children =
            names.map(|name| DirectoryEntry { name: name.to_string_lossy().into(), is_directory: true, bytes: 0 });
        let mut entries: Vec<_> = files.chain(children).collect();
        entries.sort();
        Ok(entries)
    }

    pub fn files(&self) -> impl Iterator<Item = (PathBuf, &File)> {
        let directories = self.directories.iter();
        directories.flat_map(|(path, directory)| directory.current.iter().map(|(name, file)| (path.join(name), file)))
    }

    pub fn used_bytes(&self) -> u64 {
        self.directories
            .values()
            .flat_map(|directory| directory.current.values())
            .map(|file| file.borrow().size())
            .sum()
    }

    /// Keeps or loses each unsynced change on its own, which is harsher than a journal.
    pub fn crash(&mut self, random: &mut fastrand::Rng) {
        for (path, directory) in std::mem::take(&mut self.removed).into_iter().rev() {
            if random.bool() && path.parent().is_some_and(|parent| self.directories.contains_key(parent)) {
                self.directories.insert(path, directory);
            }
        }
        for directory in self.directories.values_mut() {
            directory.unsynced.retain(|_| random.bool());
            directory.sync();
            directory.current = directory.durable.clone();
            directory.current.values().for_each(|file| file.borrow_mut().lose_unsynced(random));
        }
    }
}
