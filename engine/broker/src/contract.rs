//! The storage contract: what each setting needs of the back end, checked at start for every data directory.

use weirline_core::StartError;
use weirline_store::{Capabilities, Disk};

use crate::settings::Settings;

/// Each setting that is in force and rests on a capability, with the value that turns it off.
fn needs(settings: &Settings) -> impl Iterator<Item = (&'static str, &'static str, Capabilities)> {
    let (storage, none) = (&settings.storage, Capabilities::NONE);
    let durable = Capabilities { durable: true, ..none };
    let reserve = Capabilities { allocates: true, reports_free_space: true, ..none };
    [
        (storage.require_durable == Some(true), "storage.require_durable", "false", durable),
        // Through a cache, a scrub would check the memory and not the disk.
        (storage.scrub_bytes_per_s > 0, "storage.scrub_bytes_per_s", "0", Capabilities { direct: true, ..none }),
        (settings.raft.reserve_bytes > 0, "replication.reserve_bytes", "0", reserve),
    ]
    .into_iter()
    .filter_map(|(is_on, setting, off, needed)| is_on.then_some((setting, off, needed)))
}

pub(crate) async fn check(disk: &dyn Disk, settings: &Settings) -> Result<(), StartError> {
    for directory in &settings.data_dirs {
        let failed = |error| StartError::storage(directory, error);
        disk.create_directory(directory).await.map_err(failed)?;
        let (offered, shown) = (disk.capabilities_at(directory).await.map_err(failed)?, directory.display());
        for (setting, off, needed) in needs(settings) {
            offered.require(needed).map_err(|lack| {
                StartError::Settings(format!(
                    "{setting} cannot be honoured in {shown}: {lack}; use ext4 or XFS, or set it to {off}"
                ))
            })?;
        }
        if !offered.durable {
            tracing::warn!(directory = %shown, "the data directory is in memory: a loss of power loses every event");
        }
    }
    Ok(())
}
