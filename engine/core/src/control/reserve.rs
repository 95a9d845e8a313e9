//! The part of the reserve that is held in a file, so that another program cannot take it.
//!
//! Partitions leave `reserve_bytes` free. If the disk fills all the same, the file is given up in two halves. The first
//! also serves the partitions' elections. The second comes only when less is free than any partition may take.

use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use crate::Core;

const INTERVAL: Duration = Duration::from_millis(250);

/// The size that the file should have, when it has `held_bytes`.
fn wanted_bytes(reserve_bytes: u64, held_bytes: u64, free_bytes: u64) -> u64 {
    let whole_bytes = reserve_bytes / 4;
    match free_bytes {
        _ if free_bytes.saturating_add(held_bytes) >= reserve_bytes / 2 + whole_bytes => whole_bytes,
        _ if free_bytes >= reserve_bytes / 8 => held_bytes.min(whole_bytes),
        _ if held_bytes > whole_bytes / 2 => whole_bytes / 2,
        _ if free_bytes < reserve_bytes / 32 => 0,
        _ => held_bytes,
    }
}

/// Makes room now if the disk is full, since starting needs some, and looks after the file from then on.
pub async fn keep_reserve(core: &Rc<Core>) {
    let (core, mut held_bytes) = (core.clone(), None);
    adjust_reserve(&core, &mut held_bytes).await;
    adjust_reserve(&core, &mut held_bytes).await;
    core.runtime.clone().spawn(async move {
        while !core.presence.is_leaving() {
            core.runtime.sleep(INTERVAL).await;
            adjust_reserve(&core, &mut held_bytes).await;
        }
    });
}

/// `held_bytes` is `None` while the file's size is not known.
async fn adjust_reserve(core: &Core, held_bytes: &mut Option<u64>) {
    let reserve_bytes = core.settings.raft.reserve_bytes;
    *held_bytes = resize_reserve(core, *held_bytes).await.ok();
    // In short segments the log's own compaction gives back as much as it takes.
    if let Some(group) = core.control_log.group().filter(|_| *held_bytes < Some(reserve_bytes / 4))
        && group.segments().last().is_some_and(|open| open.bytes > reserve_bytes / 64)
    {
        group.roll();
    }
}

async fn resize_reserve(core: &Core, known_bytes: Option<u64>) -> io::Result<u64> {
    let directory = &core.settings.data_dirs[0];
    let path: PathBuf = directory.join("reserve");
    let held_bytes = match known_bytes {
        Some(bytes) => bytes,
        None => core.disk.list(directory).await?.iter().find(|it| it.name == "reserve").map_or(0, |it| it.bytes),
    };
    let free_bytes = core.disk.free_bytes(directory).await?;
    let wanted_bytes = wanted_bytes(core.settings.raft.reserve_bytes, held_bytes, free_bytes);
    if wanted_bytes == held_bytes {
        return Ok(held_bytes);
    }
    let file = if held_bytes == 0 { core.disk.create(&path).await? } else { core.disk.open(&path).await? };
    if wanted_bytes > held_bytes {
        file.allocate(wanted_bytes).await?;
    } else {
        tracing::warn!(directory = %directory.display(), free_bytes, "the disk is full; giving up reserved space");
        file.truncate(wanted_bytes).await?;
    }
    // Some file systems hand out freed blocks again only after their next commit.
    file.sync().await?;
    Ok(wanted_bytes)
}

#[cfg(test)]
mod tests {
    use super::wanted_bytes;

    #[test]
    fn file_goes_in_two_halves_and_returns_only_with_room_to_spare() {
        let cases = [(0, 100, 16), (16, 30, 16), (16, 7, 8), (16, 0, 8), (8, 4, 8), (8, 1, 0), (0, 40, 0), (0, 48, 16)];
        for (held, free, wanted) in cases {
            assert_eq!(wanted_bytes(64, held, free), wanted, "{held} held, {free} free");
        }
        assert_eq!(wanted_bytes(0, 16, 5), 0);
    }
}
