//! What a node does when its own copy of the control log is damaged beyond what the replica repairs by itself.
//!
//! It never goes on with a part of the metadata, so damage can delete no topic: it copies the whole again, or it stops.

use std::path::Path;

use weirline_replica::{Group, Status};
use weirline_runtime::Signal;
use weirline_store::{Disk, Log};

use crate::{Settings, StartError};

pub(super) async fn must_be_copied(settings: &Settings, disk: &dyn Disk, directory: &Path) -> Result<bool, StartError> {
    let exists = Log::exists(disk, directory).await;
    let cause = if exists.map_err(|error| StartError::storage(directory, error))? {
        let damage = Log::fatal_damage(disk, directory).await;
        let Some(damage) = damage.map_err(|error| StartError::storage(directory, error))? else {
            return Ok(false);
        };
        damage.to_string()
    } else {
        "the metadata log is missing".to_owned()
    };
    if !has_other_seeds(settings) {
        let cause = format!("{cause}, and no other seed has a copy; see `weirline log repair`, or restore a backup");
        return Err(StartError::storage(directory, cause));
    }
    tracing::warn!(directory = %directory.display(), %cause, "joining again to copy the metadata log");
    Ok(true)
}

fn has_other_seeds(settings: &Settings) -> bool {
    settings.seeds.iter().flatten().any(|(&seed, _)| seed != settings.node)
}

/// Ends when the replica has a fault that no peer can repair, and gives its cause.
pub(super) async fn lasting_fault(settings: &Settings, group: &Group, changed: &Signal) -> String {
    // Damage among the founder's first entries hides that there are other members, until one of them calls.
    let hides_members = || {
        let Status { recovering, voters, .. } = group.status();
        recovering && voters.len() <= 1 && has_other_seeds(settings) && !group.has_failed_write()
    };
    let may_be_helped = || settings.seeds.is_some() && (group.awaits_checkpoint() || hides_members());
    if let Some(cause) = group.fault().filter(|_| may_be_helped()) {
        tracing::warn!(%cause, "waiting for another node's copy of the metadata");
    }
    changed.until(|| group.fault().is_some() && !may_be_helped()).await;
    group.fault().unwrap_or_default()
}
