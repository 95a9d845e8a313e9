//! Checks of a data directory: its file system, its free space, O_DIRECT, and how long a sync takes.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use weirline_io::probe;

use super::finding::Verdict;

const SYNCS: usize = 200;
const SYNC_TIME_LIMIT: Duration = Duration::from_secs(2);
/// Flash with a protected cache stays well below both.
const SLOW_MEDIAN: Duration = Duration::from_millis(2);
const SLOW_P99: Duration = Duration::from_millis(10);
const LOW_FREE_PERCENT: u64 = 10;
const MOVE: &str = "put the data directory on ext4 or XFS, on a local device";

pub fn file_system(directory: &Path) -> Vec<Verdict> {
    let (place, shown) = (nearest_existing(directory), directory.display());
    let mounts = std::fs::read("/proc/self/mounts").unwrap_or_default();
    let mut verdicts = vec![judge_mount(directory, mount_of(&place, &String::from_utf8_lossy(&mounts)))];
    verdicts.push(match probe::time_syncs(&place, 1, SYNC_TIME_LIMIT) {
        Ok(_) => Verdict::ok(format!("{shown} takes O_DIRECT writes")),
        Err(error) => unwritable(directory, &error),
    });
    if let Ok((free, all)) = probe::space(&place) {
        let detail = format!("{shown} has {:.1} of {:.1} GB free", free as f64 / 1e9, all as f64 / 1e9);
        verdicts.push(if free < all / 100 * LOW_FREE_PERCENT {
            Verdict::warning(detail, "shorten a topic's retention, delete a stale subscription, or add a node")
        } else {
            Verdict::ok(detail)
        });
    }
    verdicts
}

pub fn sync_latency(directory: &Path) -> Verdict {
    match probe::time_syncs(&nearest_existing(directory), SYNCS, SYNC_TIME_LIMIT) {
        Ok(times) => judge_syncs(directory, times),
        Err(error) => unwritable(directory, &error),
    }
}

fn judge_syncs(directory: &Path, mut times: Vec<Duration>) -> Verdict {
    times.sort();
    let (median, p99) = (times[times.len() / 2], times[times.len() * 99 / 100]);
    let [median_ms, p99_ms] = [median, p99].map(|time| time.as_secs_f64() * 1e3);
    let (shown, count) = (directory.display(), times.len());
    let detail = format!("{shown}: median {median_ms:.2} ms, p99 {p99_ms:.2} ms, over {count} synced writes of 4 KiB");
    if median <= SLOW_MEDIAN && p99 <= SLOW_P99 {
        return Verdict::ok(detail);
    }
    Verdict::warning(detail, "every publish waits for a sync; use an NVMe device with power-loss protection, unshared")
}

fn unwritable(directory: &Path, error: &io::Error) -> Verdict {
    let shown = directory.display();
    let remedy = match error.kind() {
        ErrorKind::InvalidInput => return Verdict::failure(format!("{shown} does not support O_DIRECT"), MOVE),
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => "free some space; never delete the node's own files",
        ErrorKind::PermissionDenied => "give the directory to the node's user, and run this command as that user",
        _ => "check the path, the mount and the kernel's log",
    };
    Verdict::failure(format!("cannot write in {shown}: {error}"), remedy)
}

fn judge_mount(directory: &Path, mount: Option<(&str, &str)>) -> Verdict {
    let shown = directory.display();
    let Some((kind, options)) = mount else {
        return Verdict::warning(format!("the file system of {shown} is not listed in /proc"), MOVE);
    };
    match kind {
        _ if options.split(',').any(|option| matches!(option, "nobarrier" | "barrier=0")) => Verdict::failure(
            format!("{shown} is mounted without barriers, so a sync may not survive a power cut"),
            "mount it without `nobarrier`",
        ),
        "ext4" | "xfs" => Verdict::ok(format!("{shown} is on {kind}")),
        "tmpfs" | "ramfs" => Verdict::failure(format!("{shown} is on {kind}, which a reboot empties"), MOVE),
        _ => Verdict::warning(format!("{shown} is on {kind}, with which Weirline is not tested"), MOVE),
    }
}

/// The type and options of the mount that holds `place`. Of two at one point the later covers the earlier.
fn mount_of<'a>(place: &Path, mounts: &'a str) -> Option<(&'a str, &'a str)> {
    let holding = mounts.lines().filter_map(|line| {
        let mut fields = line.split(' ').skip(1);
        let point = fields.next()?.replace(r"\040", " ").replace(r"\011", "\t").replace(r"\134", r"\");
        place.starts_with(&point).then_some((point.len(), (fields.next()?, fields.next()?)))
    });
    holding.max_by_key(|(length, _)| *length).map(|(_, mount)| mount)
}

/// A directory that the node has yet to make will be on the file system of its nearest ancestor.
fn nearest_existing(directory: &Path) -> PathBuf {
    let absolute = std::path::absolute(directory).unwrap_or_else(|_| directory.into());
    absolute.ancestors().find_map(|ancestor| ancestor.canonicalize().ok()).unwrap_or(absolute)
}

#[cfg(test)]
mod tests {
    use super::super::finding::Level;
    use super::*;

    #[test]
    fn a_directory_is_judged_by_the_innermost_and_latest_mount() {
        let mounts = "a / ext4 rw 0 0\nb /my\\040data xfs rw 0 0\nc /my\\040data tmpfs rw 0 0\n\
                      d /fast ext4 rw,nobarrier 0 0\ne /far nfs4 rw 0 0\n";
        let level = |path: &str| judge_mount(path.as_ref(), mount_of(path.as_ref(), mounts)).level;
        let levels = ["/var/lib", "/faster", "/my data/x", "/fast/x", "/far"].map(level);
        assert_eq!(levels, [Level::Ok, Level::Ok, Level::Failure, Level::Failure, Level::Warning]);
    }

    #[test]
    fn slow_syncs_warn_by_their_median_or_their_tail() {
        let level = |usual_us, slowest_us| {
            let times = (0..200).map(|index| Duration::from_micros(if index < 5 { slowest_us } else { usual_us }));
            judge_syncs("data".as_ref(), times.collect()).level
        };
        assert_eq!(
            [level(100, 900), level(5000, 6000), level(100, 50_000)],
            [Level::Ok, Level::Warning, Level::Warning]
        );
    }
}
