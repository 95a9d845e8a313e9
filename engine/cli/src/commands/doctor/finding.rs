//! What a check found. Whatever is not in order carries its remedy.

use std::fmt;

use clap::ValueEnum;
use serde::Serialize;

use crate::output::printable;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    Settings,
    Certificates,
    Kernel,
    IoUring,
    Memlock,
    Descriptors,
    FileSystem,
    Sync,
    UdpBuffers,
    Offloads,
    Clock,
    Peers,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Ok,
    /// A node works, but slowly or at risk.
    Warning,
    /// A node cannot start, or cannot keep its promises.
    Failure,
}

#[derive(Debug, Serialize)]
pub struct Verdict {
    pub level: Level,
    pub detail: String,
    pub remedy: Option<String>,
}

impl Verdict {
    pub fn ok(detail: impl Into<String>) -> Verdict {
        Verdict { level: Level::Ok, detail: detail.into(), remedy: None }
    }

    pub fn warning(detail: impl Into<String>, remedy: impl Into<String>) -> Verdict {
        Verdict { level: Level::Warning, detail: detail.into(), remedy: Some(remedy.into()) }
    }

    pub fn failure(detail: impl Into<String>, remedy: impl Into<String>) -> Verdict {
        Verdict { level: Level::Failure, ..Verdict::warning(detail, remedy) }
    }
}

#[derive(Serialize)]
pub struct Finding {
    pub check: Check,
    #[serde(flatten)]
    pub verdict: Verdict,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Verdict { level, detail, remedy } = &self.verdict;
        let level = match level {
            Level::Ok => "ok",
            Level::Warning => "warning",
            Level::Failure => "FAILURE",
        };
        let check = self.check.to_possible_value().expect("no check is hidden");
        let remedy = remedy.as_ref().map(|remedy| format!("remedy: {remedy}"));
        let lines: Vec<_> = detail.lines().chain(remedy.as_deref()).map(printable).collect();
        write!(f, "{level:8} {:13} {}", check.get_name(), lines.join(&format!("\n{:23}", "")))
    }
}
