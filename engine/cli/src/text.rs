//! Input files as text: UTF-8, or UTF-16 with a byte order mark.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use weirline_record::file::NOT_TEXT;

/// Opens a file, or for `-` the standard input, and gives its name for messages.
pub fn open(path: &Path) -> anyhow::Result<(String, File)> {
    let (name, opened) = match path.to_str() {
        Some("-") => ("stdin".to_owned(), io::stdin().as_fd().try_clone_to_owned().map(File::from)),
        _ => (path.display().to_string(), File::open(path)),
    };
    let file = opened.with_context(|| format!("cannot open {name}"))?;
    ensure!(!file.metadata().is_ok_and(|metadata| metadata.is_dir()), "{name} is a directory; name a file");
    Ok((name, file))
}

/// What has no mark of UTF-16 is passed on unchecked, so that its reader can say where it stops being UTF-8.
pub fn decoded(bytes: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

pub fn read_bytes(input: impl Read, most_bytes: usize) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    input.take(most_bytes as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= most_bytes, "it has more than {most_bytes} bytes");
    Ok(bytes)
}

pub fn read(input: impl Read, most_bytes: usize) -> anyhow::Result<String> {
    String::from_utf8(read_bytes(decoded(input), most_bytes)?)
        .ok()
        .filter(|text| !text.contains('\0'))
        .context(NOT_TEXT)
}
