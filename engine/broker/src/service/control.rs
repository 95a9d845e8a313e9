//! This core's view of the control state, and proposals to change it.

use std::cell::Ref;
use std::time::Duration;

use weirline_control::delivery::{Config, Mode, Sink};
use weirline_control::{Entry, Outcome, State, Topology};

use weirline_core::{Core, FIRST_CORE, Peers, Problem, Retry};
use weirline_delivery::{SinkRequest, check_config, check_topology, checked_sink};

use crate::settings::{GroupSettings, Settings};

#[derive(Clone, Copy)]
pub struct Control<'a> {
    pub(crate) core: &'a Core,
    pub(crate) settings: &'a Settings,
}

impl<'a> Control<'a> {
    /// Never hold it across an `await`.
    pub fn state(self) -> Ref<'a, State> {
        self.core.view.state()
    }

    /// Ends once `condition` holds. It is tested now and after each entry.
    pub async fn until(self, condition: impl Fn(&State) -> bool) {
        self.core.view.applied.until(|| condition(&self.core.view.state())).await;
    }

    /// Waits a while for the node to have started.
    pub async fn serving(self) -> Result<(), Problem> {
        self.core.presence.serving().await
    }

    /// Ends once the view has all that was committed before the call.
    pub async fn catch_up(self) -> Result<(), Problem> {
        self.core.control.catch_up().await
    }

    /// The same, but a node that is cut off soon goes on with what it has.
    pub async fn try_catch_up(self) -> Result<(), Problem> {
        self.core.control.try_catch_up().await
    }

    /// Ends once the view has the command, and the audit trail its records.
    pub async fn propose(self, entry: impl Into<Entry>) -> Result<Outcome, Problem> {
        self.core.control.propose(entry).await
    }

    /// With a choice of whether a command that may have been committed is sent again.
    pub async fn propose_with(self, entry: impl Into<Entry>, retry: Retry) -> Result<Outcome, Problem> {
        self.core.control.propose_with(entry, retry).await
    }

    /// Whether the node is in touch with the leader, so that the view is current.
    pub fn has_session(self) -> bool {
        self.core.presence.session().is_some()
    }

    pub fn is_leaving(self) -> bool {
        self.core.presence.is_leaving()
    }

    /// The first core reports what is the same on all.
    pub fn is_first_core(self) -> bool {
        self.core.address.core == FIRST_CORE
    }

    pub fn address(self) -> weirline_record::Address {
        self.core.address
    }

    pub fn group_settings(self) -> GroupSettings {
        self.settings.groups
    }

    /// For each core.
    pub fn schedule_memory_bytes(self) -> usize {
        self.settings.storage.schedule_memory_bytes
    }

    pub fn request_timeout(self) -> Duration {
        self.core.settings.timing.request_timeout()
    }

    /// Of one topic.
    pub fn max_partitions(self) -> u32 {
        self.settings.max_partitions
    }

    pub fn topology(self) -> Topology {
        self.settings.cluster_or_alone().topology
    }

    /// Refuses a mode that the cluster's topology lacks.
    pub fn check_mode(self, mode: Mode) -> Result<(), Problem> {
        check_topology(&self.core.view.state(), mode)
    }

    /// For settings that come from another cluster.
    pub fn check_config(self, config: &Config) -> Result<(), Problem> {
        check_config(&self.settings.delivery, config)
    }

    pub fn allows_private_targets(self) -> bool {
        self.settings.delivery.allow_private_targets
    }

    /// For a service's own requests between cores.
    pub fn peers(self) -> &'a Peers {
        &self.core.peers
    }

    /// For a proposal that makes a webhook.
    pub fn checked_sink(self, request: SinkRequest) -> Result<Sink, Problem> {
        checked_sink(&self.settings.delivery, request)
    }
}
