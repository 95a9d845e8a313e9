//! The file that says whose data directory this is.
//!
//! It is written before anything that depends on it, and says when the control log has been created, so that a log
//! that has gone missing is never mistaken for one that was never made.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use weirline_control::{Disk, Topology};
use weirline_core::{Core, StartError};
use weirline_record::NodeId;
use weirline_store::files;

const VERSION: u32 = 1;
const FILE: &str = "identity";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    pub(crate) node: NodeId,
    pub(crate) disk: Disk,
    /// How many times the node has started on this disk.
    pub(crate) boot: u64,
    pub(crate) membership: Option<Membership>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Membership {
    pub(crate) cluster_id: u64,
    pub(crate) name: String,
    pub(crate) topology: Topology,
    /// Of the node's replica of the control log.
    pub(crate) incarnation: u32,
    pub(crate) founder: bool,
    pub(crate) log_created: bool,
}

fn path(core: &Core) -> PathBuf {
    core.settings.data_dirs[0].join(FILE)
}

impl Identity {
    /// Reads the node's identity, or makes one for an empty directory, and counts this boot.
    pub(crate) async fn next_boot(core: &Core) -> Result<Identity, StartError> {
        let (path, node) = (path(core), core.settings.node);
        for directory in &core.settings.data_dirs {
            core.disk.create_directory(directory).await.map_err(|error| StartError::storage(directory, error))?;
        }
        let stored = files::read_checked(&*core.disk, &path, VERSION).await;
        let mut identity = match stored.map_err(|error| StartError::storage(&path, error))? {
            Some((_, bytes)) => postcard::from_bytes(&bytes).map_err(|error| StartError::storage(&path, error))?,
            None if core.disk.list(&core.control_log.directory()).await.is_ok() => {
                let cause = "it is missing, though the directory holds data; restore it, or empty the directory";
                return Err(StartError::storage(&path, cause));
            }
            None => {
                // Starting as a wiped node would give up every replica that the other directories hold.
                for other in &core.settings.data_dirs[1..] {
                    if core.disk.list(other).await.is_ok_and(|files| files.iter().any(|file| file.name == FILE)) {
                        let cause = format!("{} holds the node's identity, so it must come first", other.display());
                        return Err(StartError::Settings(format!("node.data_dir is out of order: {cause}")));
                    }
                }
                let disk = Disk { partitions: core.runtime.random(), metadata: core.runtime.random() };
                Identity { node, disk, boot: 0, membership: None }
            }
        };
        if identity.node != node {
            let cause = format!("{} belongs to node {}, but node.id is {node}", path.display(), identity.node);
            return Err(StartError::Settings(cause));
        }
        identity.boot += 1;
        identity.save(core).await?;
        Ok(identity)
    }

    pub(crate) async fn save(&self, core: &Core) -> Result<(), StartError> {
        let (path, bytes) = (path(core), postcard::to_stdvec(self).expect("an identity serialises without failing"));
        files::write_atomic(&*core.disk, &path, VERSION, &bytes)
            .await
            .map_err(|error| StartError::storage(&path, error))
    }
}
