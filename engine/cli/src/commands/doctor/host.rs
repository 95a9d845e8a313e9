//! Checks of the settings, the kernel, this process's limits, the network stack and the clock.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use weirline_io::{PreflightError, check_process, probe};
use weirline_node::{NodeError, Outline};

use super::finding::Verdict;
use crate::output::counted;

const OLDEST_KERNEL: (u32, u32) = (5, 8);
/// Each log holds a few, and so does each HTTP connection.
const WANTED_DESCRIPTORS: u64 = 16_384;
const RENEW_WITHIN_DAYS: i64 = 30;

pub fn settings(file: Option<&Path>, loaded: &Result<Outline, NodeError>) -> Verdict {
    match (file, loaded) {
        (_, Err(error)) => {
            Verdict::failure(error.to_string(), "correct it, or run as a user who can read the node's files")
        }
        (None, Ok(_)) => Verdict::ok("no file, so the defaults of `weirline serve` apply"),
        (Some(file), Ok(outline)) => {
            Verdict::ok(format!("{} is valid, for {}", file.display(), counted(outline.cores as u64, "core")))
        }
    }
}

pub fn certificates(expiries: &[(PathBuf, i64)]) -> Vec<Verdict> {
    let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs() as i64);
    let judge = |(path, expiry): &(PathBuf, i64)| {
        let days = (expiry - now).div_euclid(86_400);
        let detail = format!("{} is valid for {}", path.display(), counted(days.unsigned_abs(), "more day"));
        let remedy = "renew it with the rotate_certificates playbook or `weirline cert --renew`";
        match days {
            ..0 => Verdict::failure(format!("{} has expired", path.display()), remedy),
            0..RENEW_WITHIN_DAYS => Verdict::warning(detail, remedy),
            _ => Verdict::ok(detail),
        }
    };
    expiries.iter().map(judge).collect()
}

pub fn kernel() -> Verdict {
    judge_kernel(fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default().trim())
}

fn judge_kernel(release: &str) -> Verdict {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map_while(|number| number.parse().ok());
    let remedy = format!("run Linux {}.{} or later", OLDEST_KERNEL.0, OLDEST_KERNEL.1);
    match numbers.next().zip(numbers.next()) {
        Some(version) if version >= OLDEST_KERNEL => Verdict::ok(format!("Linux {release}")),
        Some(_) => Verdict::failure(format!("Linux {release} is too old"), remedy),
        None => Verdict::warning("the kernel's version cannot be read from /proc", remedy),
    }
}

pub fn io_uring() -> Verdict {
    match check_process(1) {
        Ok(()) => Verdict::ok("a ring can be set up and used"),
        Err(PreflightError::IoUringBlocked(error)) => Verdict::failure(
            format!("io_uring is not available: {error}"),
            "`sysctl -w kernel.io_uring_disabled=0`; in a container, let the seccomp filter allow io_uring_setup, \
             io_uring_enter and io_uring_register",
        ),
        Err(_) => Verdict::warning("not tried, for lack of locked memory", "raise the memlock limit first"),
    }
}

pub fn memlock(cores: usize) -> Verdict {
    let (cores_text, (limit_bytes, _)) = (counted(cores as u64, "core"), probe::hard_limits());
    match check_process(cores) {
        Err(PreflightError::Memlock { limit_kib, needed_kib }) => Verdict::failure(
            format!("the limit is {limit_kib} KiB, and {needed_kib} KiB must be free for {cores_text}"),
            "`ulimit -l 65536`, or `LimitMEMLOCK=64M` in a systemd unit; the package's own unit lifts the limit",
        ),
        _ if limit_bytes == u64::MAX => Verdict::ok("no limit"),
        _ => Verdict::ok(format!("the limit is {} KiB, for {cores_text}", limit_bytes >> 10)),
    }
}

pub fn descriptors() -> Verdict {
    let (_, limit) = probe::hard_limits();
    let detail = format!("the hard limit is {limit}");
    if limit >= WANTED_DESCRIPTORS {
        return Verdict::ok(detail);
    }
    Verdict::warning(detail, "`ulimit -Hn 524288` as root, or `LimitNOFILE=524288` in a systemd unit")
}

pub fn udp_buffers() -> Verdict {
    let wanted = probe::WANTED_UDP_BUFFER_BYTES;
    let remedy = format!("`sysctl -w net.core.rmem_max={wanted} net.core.wmem_max={wanted}`, on the host itself");
    match probe::udp_buffer_bytes() {
        Ok(granted) if granted >= wanted => Verdict::ok(format!("{} KiB each way", granted >> 10)),
        Ok(granted) => Verdict::warning(format!("capped at {} KiB, which slows QUIC", granted >> 10), remedy),
        Err(error) => Verdict::failure(format!("cannot make a UDP socket: {error}"), "allow AF_INET sockets"),
    }
}

pub fn offloads() -> Vec<Verdict> {
    let mut verdicts = vec![match probe::has_udp_offloads() {
        Ok(true) => Verdict::ok("the kernel has UDP segmentation and receive offload"),
        Ok(false) => Verdict::warning("the kernel lacks UDP GSO or GRO, which slows QUIC", "use a stock kernel"),
        Err(error) => Verdict::warning(format!("cannot try them: {error}"), "`ip link set lo up`"),
    }];
    for entry in fs::read_dir("/sys/class/net").into_iter().flatten().flatten() {
        let is_up = fs::read_to_string(entry.path().join("operstate")).is_ok_and(|state| state.trim() == "up");
        // Bridges, bonds and tunnels have no device, and hand their packets to one that has.
        if !is_up || !entry.path().join("device").exists() {
            continue;
        }
        let name = entry.file_name().to_string_lossy().into_owned();
        verdicts.push(match probe::offloads_turned_off(&name) {
            Ok(off) if off.is_empty() => Verdict::ok(format!("{name} has checksum offload, GSO and GRO on")),
            Ok(off) => Verdict::warning(
                format!("{name} has {} off", off.join(" and ")),
                format!("`ethtool -K {name} {} on`", off.join(" on ")),
            ),
            Err(error) => Verdict::warning(format!("cannot ask {name}: {error}"), format!("see `ethtool -k {name}`")),
        });
    }
    verdicts
}

pub fn clock() -> Verdict {
    let remedy = "run chrony or systemd-timesyncd; retention, expiry and certificates go by the wall clock";
    match probe::is_clock_synchronised() {
        Ok(true) => Verdict::ok("a time service keeps it synchronised"),
        Ok(false) => Verdict::warning("no time service keeps it synchronised", remedy),
        Err(error) => Verdict::warning(format!("cannot ask whether it is synchronised: {error}"), remedy),
    }
}

#[cfg(test)]
mod tests {
    use super::super::finding::Level;
    use super::*;

    #[test]
    fn kernel_versions_compare_as_numbers() {
        let levels = ["5.10.0-28-amd64", "6.1.0", "5.8", "5.4.0-150", "4.19.0", ""].map(|it| judge_kernel(it).level);
        assert_eq!(levels, [Level::Ok, Level::Ok, Level::Ok, Level::Failure, Level::Failure, Level::Warning]);
    }

    #[test]
    fn a_certificate_warns_in_its_last_month_and_fails_after_it() {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
        let expiries = [40 * 86_400, 3600, -3600].map(|left| (PathBuf::from("node.pem"), now + left));
        let levels: Vec<_> = certificates(&expiries).iter().map(|verdict| verdict.level).collect();
        assert_eq!(levels, [Level::Ok, Level::Warning, Level::Failure]);
    }
}
