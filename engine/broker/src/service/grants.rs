//! Checks of a caller beside [`Engine::permit`](crate::Engine::permit), and the audit trail.

use std::rc::Rc;

use serde_json::Value;
use weirline_control::Topic;
use weirline_control::audit::Record;

use crate::shard::Shard;
use crate::{Action, Context, Problem};

#[derive(Clone, Copy)]
pub struct Grants<'a>(pub(super) &'a Rc<Shard>);

impl Grants<'_> {
    /// The caller's topic of this name, if they may do `action` there.
    pub async fn topic_for(self, context: &Context, name: &str, action: Action) -> Result<Rc<Topic>, Problem> {
        self.0.topic_for(context, name, action).await
    }

    /// Refuses a caller whose grants to publish to `topic` all limit the type or source.
    pub fn permit_any_event(self, context: &Context, topic: &str) -> Result<(), Problem> {
        self.0.permit_any_event(context, topic)
    }

    /// The output of `work`, unless the caller's credential is withdrawn first.
    pub async fn unless_withdrawn<T>(
        self,
        context: &Context,
        work: impl Future<Output = Result<T, Problem>>,
    ) -> Result<T, Problem> {
        self.0.unless_withdrawn(context, work).await
    }

    /// Waits for every live node to have what this core's view says of who may do what.
    pub async fn spread(self) {
        self.0.spread().await;
    }

    /// The audit record to propose with a command. `None` if the node keeps no trail.
    pub fn record_of(self, context: &Context, action: &str, subject: &str, details: Value) -> Option<Record> {
        self.0.record_of(context, action, subject, details)
    }

    /// Commits the record of an act that changes no control state. The act must wait for this, and fail with it.
    pub async fn audit(self, context: &Context, action: &str, subject: &str, details: Value) -> Result<(), Problem> {
        self.0.audit_act(context, action, subject, details).await
    }
}
