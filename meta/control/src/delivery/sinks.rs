//! Why a sink is not being sent to: its receiver's trouble, a suspension, or the hold after a restore.

use serde::{Deserialize, Serialize};

use super::ConfigChange;
use crate::TokenId;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SinkState {
    #[default]
    Active,
    /// Its latest request failed.
    Failing,
    /// The receiver is down or overloaded, and gets only probes.
    Paused,
    /// Until it is given again.
    Suspended,
    /// Until the restore that brought it is resumed, or the link of its topic is promoted.
    Held,
}

impl SinkState {
    pub fn name(self) -> &'static str {
        match self {
            SinkState::Active => "active",
            SinkState::Failing => "failing",
            SinkState::Paused => "paused",
            SinkState::Suspended => "suspended",
            SinkState::Held => "held",
        }
    }
}

/// What a sink's sender last reported, so that every node can show it and the next sender can go on from it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SinkHealth {
    /// Active, failing or paused.
    pub state: SinkState,
    pub last_error: Option<SinkError>,
    /// The end of the receiver's latest `Retry-After`, in milliseconds since 1970.
    pub retry_at_ms: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SinkError {
    pub cause: String,
    pub time_ms: u64,
}

impl ConfigChange {
    pub(crate) fn sink_owner(&self) -> Option<TokenId> {
        self.sink.as_ref()?.as_ref()?.owner
    }
}
