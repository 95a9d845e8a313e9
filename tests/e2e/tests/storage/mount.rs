//! A file system on a loop device, in a directory of the test's own. It needs root.
//!
//! Whatever cuts or fills it first checks that the descriptor in its hand lies on the test's own image.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;
use weirline_e2e::wait_until;

/// The least that XFS accepts, and a little.
const IMAGE_BYTES: u64 = 320 << 20;
/// `FS_IOC_SHUTDOWN`, and its flag that leaves the journal unwritten.
const SHUTDOWN: u32 = 0x8004_587d;
const NO_LOG_FLUSH: u32 = 2;

pub struct Mount {
    directory: TempDir,
}

fn succeeds(command: &mut Command) -> bool {
    command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}")).status.success()
}

impl Mount {
    /// `kind` is `ext4` or `xfs`.
    pub fn new(kind: &str) -> Mount {
        let mount = Mount { directory: tempfile::Builder::new().prefix("weirline-mount-").tempdir().unwrap() };
        File::create(mount.image()).and_then(|image| image.set_len(IMAGE_BYTES)).unwrap();
        fs::create_dir(mount.path()).unwrap();
        // Without a share for root, the node and the filler have the same space as any user would.
        let layout: &[&str] = if kind == "xfs" { &["-b", "size=4096"] } else { &["-b", "4096", "-m", "0"] };
        assert!(succeeds(Command::new(format!("mkfs.{kind}")).arg("-q").args(layout).arg(mount.image())));
        mount.attach();
        mount
    }

    pub fn path(&self) -> PathBuf {
        self.directory.path().join("mounted")
    }

    pub fn data_dir(&self) -> PathBuf {
        self.path().join("data")
    }

    fn image(&self) -> PathBuf {
        self.directory.path().join("image")
    }

    fn attach(&self) {
        let mounted = succeeds(Command::new("mount").args(["-o", "loop"]).arg(self.image()).arg(self.path()));
        assert!(mounted, "cannot mount {:?}; this test needs root and a free loop device", self.image());
    }

    /// Whether `file` is on a loop device that this image backs.
    fn holds(&self, file: &File) -> bool {
        let device = file.metadata().unwrap().dev();
        let source = format!("/sys/dev/block/{}:{}/loop/backing_file", libc::major(device), libc::minor(device));
        let image = self.image().canonicalize().unwrap();
        fs::read_to_string(source).is_ok_and(|backing| Path::new(backing.trim_end()) == image)
    }

    /// Opens `path`, which must be on this file system.
    #[track_caller]
    pub fn open_own(&self, path: &Path) -> File {
        let file = File::open(path).unwrap();
        assert!(self.holds(&file), "{path:?} is not on the test's own image");
        file
    }

    /// Stops the file system at once, as a loss of power would: what its journal has not committed is gone.
    pub fn cut(&self) {
        let root = self.open_own(&self.path());
        // SAFETY: the descriptor is open, and the call reads one `u32` through the pointer.
        assert_eq!(unsafe { libc::ioctl(root.as_raw_fd(), SHUTDOWN as _, &NO_LOG_FLUSH) }, 0);
    }

    /// Mounts it anew, once the processes that used it have let go.
    pub fn recover(&self) {
        wait_until("the file system to be free", || succeeds(Command::new("umount").arg(self.path())));
        self.attach();
    }

    /// Takes all but `left_bytes`, as another program would, and gives the file.
    pub fn fill(&self, left_bytes: u64) -> PathBuf {
        let path = self.path().join("filler");
        let (file, mut size) = (File::create(&path).unwrap(), 0);
        assert!(self.holds(&file), "{path:?} is not on the test's own image");
        for step in [16 << 20, 1 << 20, 4096] {
            // SAFETY: the descriptor is open, and the call takes no pointer.
            while unsafe { libc::fallocate(file.as_raw_fd(), 0, size, step) } == 0 {
                size += step;
                assert!(size as u64 <= IMAGE_BYTES);
            }
        }
        if left_bytes > 0 {
            file.set_len(size as u64 - left_bytes).unwrap();
        }
        file.sync_all().unwrap();
        path
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        succeeds(Command::new("umount").arg("--lazy").arg(self.path()));
    }
}

#[test]
#[ignore = "needs root"]
fn another_image_does_not_pass_for_a_mounts_own() {
    let (one, other) = (Mount::new("ext4"), Mount::new("ext4"));
    let root = one.open_own(&one.path());
    assert!(!other.holds(&root));
}
