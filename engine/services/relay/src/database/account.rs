//! What the operating system and the password file know of a user.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, ensure};

pub fn own_name() -> anyhow::Result<String> {
    // SAFETY: `geteuid` takes nothing and cannot fail.
    name_of(unsafe { libc::geteuid() }).context("name the database's user, with user= or PGUSER")
}

pub fn name_of(user: libc::uid_t) -> anyhow::Result<String> {
    let (mut entry, mut texts, mut found) = (MaybeUninit::uninit(), vec![0; 16 << 10], std::ptr::null_mut());
    // SAFETY: each pointer is to a live local, and the length is that of `texts`.
    unsafe { libc::getpwuid_r(user, entry.as_mut_ptr(), texts.as_mut_ptr(), texts.len(), &mut found) };
    ensure!(!found.is_null(), "the user with id {user} has no name");
    // SAFETY: `found` points to `entry`, now filled, whose name is a C string within `texts`.
    Ok(unsafe { CStr::from_ptr((*found).pw_name) }.to_string_lossy().into_owned())
}

/// The password of the first line that matches the host, the port, the database and the user.
pub fn password_in(file: &Path, wanted: [&str; 4]) -> anyhow::Result<Option<String>> {
    let Ok(text) = std::fs::read(file) else { return Ok(None) };
    let is_private = std::fs::metadata(file)?.mode() & 0o077 == 0;
    ensure!(is_private, "the password file {} is ignored, since others may read it; chmod it to 0600", file.display());
    Ok(String::from_utf8_lossy(&text).lines().find_map(|line| password_of(line, wanted)))
}

fn password_of(mut line: &str, wanted: [&str; 4]) -> Option<String> {
    for wanted in wanted {
        let (text, rest) = field(line);
        line = rest.filter(|_| line.starts_with("*:") || text == wanted)?;
    }
    Some(field(line).0)
}

/// The text up to a colon that is not escaped, and what follows that.
fn field(line: &str) -> (String, Option<&str>) {
    let (mut text, mut characters) = (String::new(), line.chars());
    while let Some(character) = characters.next() {
        match character {
            ':' => return (text, Some(characters.as_str())),
            '\\' => text.push(characters.next().unwrap_or('\\')),
            _ => text.push(character),
        }
    }
    (text, None)
}
