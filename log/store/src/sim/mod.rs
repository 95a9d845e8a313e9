//! A disk in memory that does the worst that a real one may, and does it the same way for the same seed.
//!
//! [`SimDisk`] is the device, and belongs to the test. [`SimDisk::handle`] gives the [`Disk`] of one boot: after a crash
//! that handle and its files fail every operation, so a task left over from before can change nothing.

mod content;
mod handle;
mod tree;

use std::cell::RefCell;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use futures_util::future::LocalBoxFuture;

pub use content::SECTOR_BYTES;

use crate::Disk;
use crate::format::BLOCK;

/// What a latency hook is asked about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Read {
        bytes: usize,
    },
    Write {
        bytes: usize,
    },
    /// Of a file or a directory, or the second half of a synced write.
    Sync,
    /// Everything else.
    Metadata,
}

/// The chance of each fault, from 0 to 1, for each operation that it can strike.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Faults {
    /// The write reports an error, and leaves any part of itself.
    pub failed_write: f64,
    /// The sync reports an error, and loses any part of what was unsynced, for good.
    pub failed_sync: f64,
    /// The write reports success, but lands elsewhere in its file.
    pub misdirected_write: f64,
}

/// What has been asked of the device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Operations that change something: the points at which [`SimDisk::crash_after`] can cut.
    pub operations: u64,
    pub read_bytes: u64,
    pub writes: u64,
    pub syncs: u64,
    pub injected_faults: u64,
    pub open_files: u64,
}

type Latency = Rc<dyn Fn(Operation) -> LocalBoxFuture<'static, ()>>;

struct Device {
    tree: tree::Tree,
    random: fastrand::Rng,
    boot: u64,
    operations_left: Option<u64>,
    latency: Option<Latency>,
    faults: Faults,
    capacity_bytes: Option<u64>,
    counts: Counts,
}

impl Device {
    fn crash(&mut self) {
        self.boot += 1;
        self.operations_left = None;
        self.tree.crash(&mut self.random);
    }

    fn strikes(&mut self, chance: f64) -> bool {
        let strikes = chance > 0.0 && self.random.f64() < chance;
        self.counts.injected_faults += u64::from(strikes);
        strikes
    }

    fn free_bytes(&self) -> u64 {
        self.capacity_bytes.map_or(1 << 50, |capacity| capacity.saturating_sub(self.tree.used_bytes()))
    }
}

/// A simulated device. Clones share it.
#[derive(Clone)]
pub struct SimDisk(Rc<RefCell<Device>>);

impl SimDisk {
    pub fn new(seed: u64) -> SimDisk {
        let mut tree = tree::Tree::default();
        tree.create_directory(Path::new("/"));
        tree.create_directory(Path::new(""));
        SimDisk(Rc::new(RefCell::new(Device {
            tree,
            random: fastrand::Rng::with_seed(seed),
            boot: 0,
            operations_left: None,
            latency: None,
            faults: Faults::default(),
            capacity_bytes: None,
            counts: Counts::default(),
        })))
    }

    /// Another device, with the same files.
    pub fn snapshot(&self) -> SimDisk {
        let (copy, mut device) = (SimDisk::new(0), self.0.borrow_mut());
        copy.0.borrow_mut().random = device.random.fork();
        copy.0.borrow_mut().tree = device.tree.snapshot();
        copy
    }

    /// The disk as this boot sees it.
    pub fn handle(&self) -> Rc<dyn Disk> {
        Rc::new(handle::Handle { device: self.clone(), boot: self.crashes() })
    }

    /// Cuts the power: whatever is not synced is lost, kept or torn.
    pub fn crash(&self) {
        self.0.borrow_mut().crash();
    }

    /// Lets this many more changing operations through, and crashes in place of the next. A synced write counts twice.
    pub fn crash_after(&self, operations: u64) {
        self.0.borrow_mut().operations_left = Some(operations);
    }

    /// How often the power has been cut.
    pub fn crashes(&self) -> u64 {
        self.0.borrow().boot
    }

    /// Makes each operation wait for the future that `hook` gives before it takes effect.
    pub fn set_latency(&self, hook: impl Fn(Operation) -> LocalBoxFuture<'static, ()> + 'static) {
        self.0.borrow_mut().latency = Some(Rc::new(hook));
    }

    pub fn set_faults(&self, faults: Faults) {
        self.0.borrow_mut().faults = faults;
    }

    /// Limits the sum of all files' sizes. It may be set below what is in use.
    pub fn set_capacity(&self, bytes: Option<u64>) {
        self.0.borrow_mut().capacity_bytes = bytes;
    }

    pub fn used_bytes(&self) -> u64 {
        self.0.borrow().tree.used_bytes()
    }

    pub fn counts(&self) -> Counts {
        self.0.borrow().counts
    }

    /// Every file with its size, sorted by path.
    pub fn files(&self) -> Vec<(PathBuf, u64)> {
        let mut files: Vec<_> = self.0.borrow().tree.files().map(|(path, file)| (path, file.borrow().size())).collect();
        files.sort();
        files
    }

    /// A file's bytes as a read would give them.
    pub fn content(&self, path: &Path) -> Option<Vec<u8>> {
        Some(self.file(path).ok()?.borrow().read(0, usize::MAX))
    }

    fn file(&self, path: &Path) -> io::Result<tree::File> {
        self.0.borrow_mut().tree.file(path)
    }

    /// Flips one bit, durably. False if the file has no such byte.
    pub fn flip_bit(&self, path: &Path, byte: u64, bit: u8) -> bool {
        let Some(file) = self.file(path).ok().filter(|file| byte < file.borrow().size()) else { return false };
        file.borrow_mut().flip(byte, bit);
        true
    }

    /// Flips a bit in a written block of one of the files that `among` accepts, and says where.
    pub fn flip_random_bit(&self, among: impl Fn(&Path) -> bool) -> Option<(PathBuf, u64)> {
        let device = &mut *self.0.borrow_mut();
        let files: Vec<_> =
            device.tree.files().filter(|(path, file)| among(path) && file.borrow().has_data()).collect();
        let (path, file) = device.random.choice(files)?;
        let byte = file.borrow().random_byte(&mut device.random)?;
        file.borrow_mut().flip(byte, device.random.u8(..8));
        Some((path, byte))
    }

    /// Makes reads of the block that holds `byte` fail, until it is written again. A file has one such block at most.
    pub fn make_unreadable(&self, path: &Path, byte: u64) -> io::Result<()> {
        self.file(path)?.borrow_mut().unreadable = Some(byte / BLOCK);
        Ok(())
    }
}
