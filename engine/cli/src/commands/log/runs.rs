//! The runs that compaction has left in a log's directory.

use std::cmp::Reverse;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::Context;
use weirline_archive::Run;
use weirline_record::Offset;

/// Their files, the latest first.
pub fn files(log: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in std::fs::read_dir(log).with_context(|| format!("cannot read {}", log.display()))? {
        paths.extend(Some(entry?.path()).filter(|path| path.extension().is_some_and(|it| it == "run")));
    }
    paths.sort_by_key(|path| Reverse(path.clone()));
    Ok(paths)
}

/// Only its index is checked.
pub fn read(path: &Path) -> anyhow::Result<Run> {
    let read = || anyhow::Ok(Run::decode(std::fs::read(path)?.into())?);
    read().with_context(|| path.display().to_string())
}

/// What is wrong with each that is not sound.
pub fn damage(log: &Path) -> Vec<String> {
    let check = |path: &PathBuf| read(path)?.verify().with_context(|| path.display().to_string());
    let errors =
        files(log).map_or_else(|error| vec![error], |all| all.iter().filter_map(|it| check(it).err()).collect());
    errors.iter().map(|error| format!("{error:#}")).collect()
}

/// The files in the order of their offsets, without those that a later one has replaced. Any that cannot be read is told to
/// `fault`.
pub fn in_order(log: &Path, mut fault: impl FnMut(anyhow::Error)) -> Vec<(Range<Offset>, PathBuf)> {
    let mut chosen = Vec::<(Range<Offset>, PathBuf)>::new();
    for path in files(log).map_err(&mut fault).unwrap_or_default() {
        let Ok(offsets) = read(&path).map(|run| run.index.offsets).map_err(&mut fault) else { continue };
        if chosen.iter().all(|(other, _)| other.end <= offsets.start || offsets.end <= other.start) {
            chosen.push((offsets, path));
        }
    }
    chosen.sort_by_key(|(offsets, _)| offsets.start);
    chosen
}
