//! What a node does when its own copy of the metadata log is damaged beyond what the replica mends by itself.
//!
//! It never goes on with a part of the metadata, so damage can delete no topic: it copies the whole again, or it stops.

use weirline_replica::{Group, Status};
use weirline_store::Log;

use crate::cluster::StartError;
use crate::shard::Shard;

impl Shard {
    /// Whether the log that this node once made is missing or will not open, so that it must join again for a copy.
    pub(crate) async fn must_copy_metadata(&self) -> Result<bool, StartError> {
        let directory = self.metadata_directory();
        let exists = Log::exists(&*self.disk, &directory).await;
        let cause = if exists.map_err(|error| StartError::storage(&directory, error))? {
            let damage = Log::fatal_damage(&*self.disk, &directory).await;
            let Some(damage) = damage.map_err(|error| StartError::storage(&directory, error))? else {
                return Ok(false);
            };
            damage.to_string()
        } else {
            "the metadata log is missing".to_owned()
        };
        if !self.has_other_seeds() {
            let cause =
                format!("{cause}, and no other seed has a copy; see `weirline log repair`, or restore a backup");
            return Err(StartError::storage(&directory, cause));
        }
        tracing::warn!(directory = %directory.display(), %cause, "joining again to copy the metadata log");
        Ok(true)
    }

    fn has_other_seeds(&self) -> bool {
        self.settings.cluster_or_alone().seeds.keys().any(|&seed| seed != self.address.node)
    }

    /// Ends when the replica has a fault that no peer can mend.
    pub(crate) async fn metadata_failure(&self, group: &Group) -> StartError {
        // Damage among the founder's first entries hides that there are other members, until one of them calls.
        let hides_members = || {
            let Status { recovering, voters, .. } = group.status();
            recovering && voters.len() <= 1 && self.has_other_seeds() && !group.has_failed_write()
        };
        let may_be_helped = || self.settings.cluster.is_some() && (group.awaits_checkpoint() || hides_members());
        if let Some(cause) = group.fault().filter(|_| may_be_helped()) {
            tracing::warn!(%cause, "waiting for another node's copy of the metadata");
        }
        self.metadata.host.changed.until(|| group.fault().is_some() && !may_be_helped()).await;
        StartError::storage(&self.metadata_directory(), group.fault().unwrap_or_default())
    }
}
