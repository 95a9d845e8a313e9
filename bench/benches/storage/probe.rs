//! What a process and its directory use, as the kernel sees it.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

pub const MIB: f64 = (1 << 20) as f64;

/// The first number after `field` in one of a process's files, such as `VmRSS:` in `status`.
pub fn field(process: u32, file: &str, field: &str) -> f64 {
    let text = fs::read_to_string(format!("/proc/{process}/{file}")).expect("the node runs");
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok());
    value.unwrap_or_else(|| panic!("no {field} in {file}"))
}

pub fn resident_mib(process: u32) -> f64 {
    field(process, "status", "VmRSS:") / 1024.0
}

pub fn descriptors(process: u32) -> f64 {
    fs::read_dir(format!("/proc/{process}/fd")).expect("the node runs").count() as f64
}

/// The space that the files below `path` take. Those that vanish meanwhile count for nothing.
pub fn disk_bytes(path: &Path) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| disk_bytes(&entry.path())).sum(),
        Err(_) => fs::metadata(path).map_or(0, |file| file.blocks() * 512),
    }
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
}
