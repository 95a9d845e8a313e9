//! The names of the files in a log's directory.

use serde::{Deserialize, Serialize};

use crate::files::TEMPORARY_SUFFIX;

pub(crate) const MANIFESTS: [&str; 2] = ["manifest-a", "manifest-b"];

/// A segment's place in the log, and how often it has been rewritten by a repair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct SegmentId {
    pub number: u64,
    pub revision: u32,
}

/// A file of ours, other than the manifests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Name {
    Segment(SegmentId),
    Index(SegmentId),
    Checkpoint(u64),
    Cut(u64),
}

impl Name {
    pub fn parse(name: &str) -> Option<Name> {
        let (stem, extension) = name.split_once('.')?;
        let segment = || {
            let (number, revision) = stem.split_once('-')?;
            Some(SegmentId { number: number.parse().ok()?, revision: revision.parse().ok()? })
        };
        let parsed = match extension {
            "log" => Name::Segment(segment()?),
            "index" => Name::Index(segment()?),
            "checkpoint" => Name::Checkpoint(stem.parse().ok()?),
            "cut" => Name::Cut(stem.parse().ok()?),
            _ => return None,
        };
        (parsed.text() == name).then_some(parsed)
    }

    /// Whether `name` is one of ours that was never finished.
    pub fn is_temporary(name: &str) -> bool {
        name.strip_suffix(TEMPORARY_SUFFIX).and_then(Name::parse).is_some()
    }

    pub fn text(self) -> String {
        match self {
            Name::Segment(id) => format!("{:012}-{}.log", id.number, id.revision),
            Name::Index(id) => format!("{:012}-{}.index", id.number, id.revision),
            Name::Checkpoint(generation) => format!("{generation:012}.checkpoint"),
            Name::Cut(generation) => format!("{generation:012}.cut"),
        }
    }

    pub fn within(self, directory: &std::path::Path) -> std::path::PathBuf {
        directory.join(self.text())
    }
}
