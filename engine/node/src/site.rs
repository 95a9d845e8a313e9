//! Tells a node's data directory from a copy of it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use weirline_broker::Site;
use xxhash_rust::xxh3::xxh3_64;

use crate::NodeError;

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

pub(crate) fn of(directory: &Path) -> Result<Site, NodeError> {
    let metadata = directory.metadata().map_err(|cause| NodeError::file("the data directory", directory, cause))?;
    let born_ns =
        metadata.created().ok().and_then(|at| at.duration_since(UNIX_EPOCH).ok()).unwrap_or_default().as_nanos();
    // Where it is hidden, every start counts as the machine's.
    let boot = std::fs::read_to_string(BOOT_ID).unwrap_or_else(|_| fastrand::u64(..).to_string());
    Ok(Site {
        directory: xxh3_64(format!("{} {born_ns}", metadata.ino()).as_bytes()),
        mount: xxh3_64(format!("{} {boot}", metadata.dev()).as_bytes()),
    })
}
