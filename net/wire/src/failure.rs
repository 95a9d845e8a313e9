//! Errors as they travel: a number that never changes its meaning, and a text that names the cause.

use std::fmt;

use bytes::{BufMut, BytesMut};
use weirline_record::NodeId;

use crate::WireError;
use crate::fields::{Fields, PutFields};

macro_rules! codes {
    ($($(#[$doc:meta])* $variant:ident = $number:literal $name:literal,)*) => {
        /// Why a request failed. Numbers from 300 to 399 are transient, also those that this build does not know.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Code {
            $($(#[$doc])* $variant,)*
            /// A number from a newer server.
            Other(u16),
        }

        impl Code {
            pub const ALL: &[Code] = &[$(Code::$variant),*];

            pub fn number(self) -> u16 {
                match self {
                    $(Code::$variant => $number,)*
                    Code::Other(number) => number,
                }
            }

            pub fn from_number(number: u16) -> Code {
                match number {
                    $($number => Code::$variant,)*
                    _ => Code::Other(number),
                }
            }

            pub fn name(self) -> &'static str {
                match self {
                    $(Code::$variant => $name,)*
                    Code::Other(_) => "other",
                }
            }
        }
    };
}

codes! {
    UnsupportedVersion = 100 "unsupported_version",
    /// A frame is damaged, of an unknown kind, or out of place.
    BadFrame = 101 "bad_frame",
    TooLarge = 102 "too_large",
    InvalidRequest = 103 "invalid_request",
    /// An event, or its batch, is invalid.
    InvalidEvent = 104 "invalid_event",
    OutOfSequence = 105 "out_of_sequence",
    UnknownProducer = 106 "unknown_producer",
    /// The batch was made for fewer partitions than the topic has now. It is not stored, and never will be.
    Misrouted = 107 "misrouted",
    Unauthenticated = 200 "unauthenticated",
    Forbidden = 201 "forbidden",
    NotFound = 202 "not_found",
    Conflict = 203 "conflict",
    DiskFull = 204 "disk_full",
    /// The topic is at `retention_bytes`, and its oldest events are not settled.
    TopicFull = 205 "topic_full",
    /// This core does not lead the partition.
    NotLeader = 300 "not_leader",
    /// Another node holds the cursor.
    Redirect = 301 "redirect",
    Unavailable = 302 "unavailable",
    QuotaExceeded = 303 "quota_exceeded",
    ShuttingDown = 304 "shutting_down",
    /// A hello or a frame's body did not arrive in time.
    TooSlow = 305 "too_slow",
    /// The partition's data is damaged on this node. Another replica may take over.
    Fenced = 306 "partition_fenced",
}

impl Code {
    /// Whether the same request may succeed later or elsewhere.
    pub fn is_transient(self) -> bool {
        (300..400).contains(&self.number())
    }
}

/// A refusal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub code: Code,
    pub detail: String,
    /// The request may have taken effect all the same.
    pub outcome_unknown: bool,
    /// How long to wait before trying again; 0 if the server has no advice.
    pub retry_after_ms: u32,
    /// The node to ask instead.
    pub redirect: Option<NodeId>,
}

impl Failure {
    pub fn new(code: Code, detail: impl Into<String>) -> Failure {
        Failure { code, detail: detail.into(), outcome_unknown: false, retry_after_ms: 0, redirect: None }
    }

    /// Marks the outcome as unknown.
    pub fn unknown(self) -> Failure {
        Failure { outcome_unknown: true, ..self }
    }

    pub(crate) fn write(&self, out: &mut BytesMut) {
        out.put_u16_le(self.code.number());
        out.put_u8(self.outcome_unknown.into());
        out.put_u32_le(self.retry_after_ms);
        out.put_u32_le(self.redirect.map_or(0, |node| node.0));
        out.put_text(&self.detail);
    }

    pub(crate) fn read(fields: &mut Fields) -> Result<Failure, WireError> {
        Ok(Failure {
            code: Code::from_number(fields.u16()?),
            outcome_unknown: fields.flag()?,
            retry_after_ms: fields.u32()?,
            redirect: Some(NodeId(fields.u32()?)).filter(|node| node.0 != 0),
            detail: fields.text()?,
        })
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.code {
            Code::Other(number) => write!(f, "{} (error {number})", self.detail),
            code => write!(f, "{} ({})", self.detail, code.name()),
        }
    }
}

impl std::error::Error for Failure {}
