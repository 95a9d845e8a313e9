//! The file that says whose data directory this is.
//!
//! It is written before anything that depends on it, and says when the metadata log has been created, so that a log
//! that has gone missing is never mistaken for one that was never made.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use weirline_control::{Disk, Topology};
use weirline_core::StartError;
use weirline_record::NodeId;
use weirline_store::files;

use crate::shard::Shard;

const VERSION: u32 = 1;
const FILE: &str = "identity";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Identity {
    pub(super) node: NodeId,
    pub(super) disk: Disk,
    /// How many times the node has started on this disk.
    pub(super) boot: u64,
    pub(super) membership: Option<Membership>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Membership {
    pub(super) cluster_id: u64,
    pub(super) name: String,
    pub(super) topology: Topology,
    /// Of the node's replica of the metadata log.
    pub(super) incarnation: u32,
    pub(super) founder: bool,
    pub(super) log_created: bool,
}

fn path(shard: &Shard) -> PathBuf {
    shard.settings.data_dirs[0].join(FILE)
}

impl Identity {
    /// Reads the node's identity, or makes one for an empty directory, and counts this boot.
    pub(super) async fn next_boot(shard: &Shard) -> Result<Identity, StartError> {
        let (path, node) = (path(shard), shard.settings.node);
        for directory in &shard.settings.data_dirs {
            shard.disk.create_directory(directory).await.map_err(|error| StartError::storage(directory, error))?;
        }
        let stored = files::read_checked(&*shard.disk, &path, VERSION).await;
        let mut identity = match stored.map_err(|error| StartError::storage(&path, error))? {
            Some((_, bytes)) => postcard::from_bytes(&bytes).map_err(|error| StartError::storage(&path, error))?,
            None if shard.disk.list(&shard.core.control_log.directory()).await.is_ok() => {
                let cause = "it is missing, though the directory holds data; restore it, or empty the directory";
                return Err(StartError::storage(&path, cause));
            }
            None => {
                // Starting as a wiped node would give up every replica that the other directories hold.
                for other in &shard.settings.data_dirs[1..] {
                    if shard.disk.list(other).await.is_ok_and(|files| files.iter().any(|file| file.name == FILE)) {
                        let cause = format!("{} holds the node's identity, so it must come first", other.display());
                        return Err(StartError::Settings(format!("node.data_dir is out of order: {cause}")));
                    }
                }
                let disk = Disk { partitions: shard.runtime.random(), metadata: shard.runtime.random() };
                Identity { node, disk, boot: 0, membership: None }
            }
        };
        if identity.node != node {
            let cause = format!("{} belongs to node {}, but node.id is {node}", path.display(), identity.node);
            return Err(StartError::Settings(cause));
        }
        identity.boot += 1;
        identity.save(shard).await?;
        Ok(identity)
    }

    pub(super) async fn save(&self, shard: &Shard) -> Result<(), StartError> {
        let (path, bytes) = (path(shard), postcard::to_stdvec(self).expect("an identity serialises without failing"));
        files::write_atomic(&*shard.disk, &path, VERSION, &bytes)
            .await
            .map_err(|error| StartError::storage(&path, error))
    }
}
