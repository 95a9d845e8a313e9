//! Why a sink is not being sent to: its receiver's trouble, a suspension, or the hold after a restore.

use serde::{Deserialize, Serialize};
use weirline_record::SubscriptionId;

use super::{ConfigChange, Outcome, Refusal, Sink, State, Subscription};
use crate::TokenId;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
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
    /// Until the restore that brought it is resumed.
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

impl Subscription {
    /// `None` without a sink.
    pub fn sink_state(&self) -> Option<SinkState> {
        Some(match self.config.sink.as_ref()? {
            sink if sink.suspended => SinkState::Suspended,
            _ if self.sink_held => SinkState::Held,
            _ => self.sink_health.state,
        })
    }
}

impl State {
    pub(super) fn report_sink(
        &mut self,
        id: SubscriptionId,
        url: &str,
        health: SinkHealth,
    ) -> Result<Outcome, Refusal> {
        let subscription = self.subscriptions.get_mut(&id).ok_or(Refusal::NoSuchSubscription)?;
        if subscription.config.sink.as_ref().is_some_and(|sink| sink.url == url) {
            subscription.sink_health = health;
        }
        Ok(Outcome::Done)
    }

    /// Suspends the sinks that a revoked token gave.
    pub(crate) fn suspend_sinks_of(&mut self, token: TokenId) {
        let owned = self.subscriptions().filter_map(|subscription| {
            let sink = subscription.config.sink.as_ref().filter(|sink| sink.owner == Some(token))?;
            Some((subscription.id, Sink { suspended: true, revoked: true, ..sink.clone() }))
        });
        for (id, sink) in owned.collect::<Vec<_>>() {
            self.revision += 1;
            let change = ConfigChange { sink: Some(Some(sink)), ..ConfigChange::default() };
            self.update_subscription(id, change).expect("the subscription exists, and keeps its mode");
        }
    }

    /// Holds every sink that there is now, or lets them all go.
    pub(crate) fn hold_sinks(&mut self, held: bool) {
        self.revision += 1;
        for subscription in self.subscriptions.values_mut() {
            subscription.sink_held = held && subscription.config.sink.is_some();
            if held {
                // It told of the old cluster's requests.
                subscription.sink_health = SinkHealth::default();
            }
        }
    }
}
