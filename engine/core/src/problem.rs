//! The engine's answer to a request that it cannot carry out. Adapters translate it and add nothing.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use weirline_control::{Exceeded, Refusal, State, TenantRefusal, delivery};
use weirline_record::{BatchError, BlockError, EventError, NodeId};

use crate::base_url;

/// The advice for a quota that only the tenant's own action frees.
const QUOTA_RETRY_AFTER: Duration = Duration::from_secs(5);

macro_rules! codes {
    ($($(#[$doc:meta])* $variant:ident = $name:literal, $status:literal;)*) => {
        /// The kind of a [`Problem`]. Its name is stable. It travels between nodes by position: add at the end.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum Code { $($(#[$doc])* $variant,)* }

        impl Code {
            pub const ALL: &[Code] = &[$(Code::$variant,)*];

            pub fn name(self) -> &'static str {
                match self { $(Code::$variant => $name,)* }
            }

            pub fn http_status(self) -> u16 {
                match self { $(Code::$variant => $status,)* }
            }
        }
    };
}

codes! {
    Invalid = "invalid_request", 400;
    InvalidEvent = "invalid_event", 400;
    InvalidFilter = "invalid_filter", 400;
    Unauthenticated = "unauthenticated", 401;
    Forbidden = "forbidden", 403;
    NotFound = "not_found", 404;
    Conflict = "conflict", 409;
    TooLarge = "too_large", 413;
    MediaType = "unsupported_media_type", 415;
    Quota = "quota_exceeded", 429;
    /// Worth trying again soon.
    Unavailable = "unavailable", 503;
    /// This core does not lead the partition, and appended nothing.
    NotLeader = "not_leader", 503;
    /// Another node must serve this: see [`Problem::redirect`].
    Redirect = "redirect", 307;
    /// The partition's data is damaged or its disk has failed.
    Fenced = "partition_fenced", 503;
    DiskFull = "disk_full", 507;
    /// The topic is at `retention_bytes`, and its oldest events are not settled.
    TopicFull = "topic_full", 507;
    Timeout = "timeout", 504;
    OutOfSequence = "out_of_sequence", 409;
    UnknownProducer = "unknown_producer", 409;
    /// The subscription's mode needs a topology that the deployment has not wired in.
    TopologyOff = "topology_off", 409;
    /// The settings are not those that the request was made for.
    PreconditionFailed = "precondition_failed", 412;
    /// A batch was made for fewer partitions than its topic has now. It is not stored, and never will be.
    Misrouted = "misrouted", 409;
    /// The events are in the archive, whose store is slow, down or damaged.
    Archive = "archive_unavailable", 503;
}

/// The node that can serve what this one cannot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Redirect {
    pub node: NodeId,
    /// Its HTTP base URL, without a trailing slash.
    pub url: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub code: Code,
    /// Names the cause, for a person.
    pub detail: String,
    pub redirect: Option<Box<Redirect>>,
    /// The position of the event at fault within its request, from 0.
    pub event_index: Option<u32>,
    retry_after_ms: Option<u32>,
    outcome_unknown: bool,
    /// With [`Code::NotLeader`]: the leader that the refusing core knows, and its term.
    pub(crate) leader: Option<(NodeId, u64)>,
}

impl Problem {
    pub fn new(code: Code, detail: impl Into<String>) -> Problem {
        let retry_after_ms = matches!(code.http_status(), 429 | 503).then_some(1000);
        let detail = detail.into();
        Problem {
            code,
            detail,
            redirect: None,
            event_index: None,
            retry_after_ms,
            outcome_unknown: false,
            leader: None,
        }
    }

    pub fn invalid(detail: impl Into<String>) -> Problem {
        Problem::new(Code::Invalid, detail)
    }

    pub fn unavailable(detail: impl Into<String>) -> Problem {
        Problem::new(Code::Unavailable, detail)
    }

    /// Sends the caller to `node`.
    pub fn redirect(state: &State, node: NodeId, detail: impl Into<String>) -> Problem {
        let Some(member) = state.members.get(&node) else { return Problem::unavailable(detail) };
        let redirect = Some(Box::new(Redirect { node, url: base_url(&member.profile) }));
        Problem { redirect, ..Problem::new(Code::Redirect, detail) }
    }

    /// Whether the request may have taken effect, or may yet. If not, nothing of it will ever appear.
    pub fn outcome_unknown(&self) -> bool {
        self.outcome_unknown
    }

    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after_ms.map(|ms| Duration::from_millis(ms.into()))
    }

    pub fn with_retry_after(self, wait: Duration) -> Problem {
        Problem { retry_after_ms: Some(wait.as_millis().try_into().unwrap_or(u32::MAX)), ..self }
    }

    pub fn with_unknown_outcome(self) -> Problem {
        Problem { outcome_unknown: true, ..self }
    }

    /// Names the event at fault.
    pub fn at_event(self, index: u32) -> Problem {
        Problem { detail: format!("event {index}: {}", self.detail), event_index: Some(index), ..self }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.detail, self.code.name())
    }
}

impl std::error::Error for Problem {}

impl From<BatchError> for Problem {
    fn from(error: BatchError) -> Problem {
        let code = if error.is_too_large() { Code::TooLarge } else { Code::InvalidEvent };
        Problem { event_index: error.index(), ..Problem::new(code, error.to_string()) }
    }
}

impl From<BlockError> for Problem {
    fn from(error: BlockError) -> Problem {
        Problem::new(Code::InvalidEvent, format!("an event is unreadable: {error}"))
    }
}

impl From<EventError> for Problem {
    fn from(error: EventError) -> Problem {
        Problem::new(if error.is_too_large() { Code::TooLarge } else { Code::InvalidEvent }, error.to_string())
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Problem {
        let code = match refusal {
            Refusal::NoSuchNode(_) | Refusal::NoSuchTopic => Code::NotFound,
            Refusal::Tenant(TenantRefusal::NoSuchTenant | TenantRefusal::NoSuchToken) => Code::NotFound,
            Refusal::Link(weirline_control::links::LinkRefusal::NoSuchLink) => Code::NotFound,
            Refusal::Quota(_) => Code::Quota,
            Refusal::Changed => Code::PreconditionFailed,
            Refusal::Outdated | Refusal::Restoring | Refusal::AuditBehind => Code::Unavailable,
            _ => Code::Conflict,
        };
        Problem::new(code, refusal.to_string())
    }
}

impl From<delivery::Refusal> for Problem {
    fn from(refusal: delivery::Refusal) -> Problem {
        use delivery::Refusal::*;
        let code = match refusal {
            NoSuchTopic | NoSuchSubscription | NoSuchSubscriber | NoSuchReplay => Code::NotFound,
            TopicsFixed | TooManyWildcards | TooManyReplays | ReplayTooWide => Code::Conflict,
            NoSuchPartition(_) | BelowFloor { .. } | NoSubscribers | FiltersNeedMulticast => Code::Invalid,
            ModeFixed(_) | TooManySubscriptions | TooManySubscribers => Code::Conflict,
            LiveElsewhere(_) | SessionOver | TooManySteps | NoSuchStep => Code::Unavailable,
        };
        Problem::new(code, refusal.to_string())
    }
}

impl From<Exceeded> for Problem {
    fn from(exceeded: Exceeded) -> Problem {
        Problem::new(Code::Quota, exceeded.to_string()).with_retry_after(QUOTA_RETRY_AFTER)
    }
}

/// An outcome of another kind than the command calls for: only a faulty peer gives one.
pub fn unexpected<T>() -> Result<T, Problem> {
    Err(Problem::unavailable("a peer gave an answer of the wrong kind").with_unknown_outcome())
}

/// Why a node cannot start, or cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{0}")]
    Settings(String),
    #[error("{}: {cause}", path.display())]
    Storage { path: PathBuf, cause: String },
    #[error("the cluster refuses this node: {0}")]
    Refused(String),
}

impl StartError {
    pub fn storage(path: &Path, cause: impl fmt::Display) -> StartError {
        StartError::Storage { path: path.to_owned(), cause: cause.to_string() }
    }
}
