//! Forwards to [`Access`](weirline_access::Access), for the parts that are not yet handed it.

use std::rc::Rc;

use serde_json::Value;
pub(crate) use weirline_access::{EventCheck, Rule, check_name};
use weirline_control::Topic;
use weirline_control::audit::Record;

use crate::shard::Shard;
use crate::{Action, Context, Problem, Scope};

impl Shard {
    pub(crate) fn permit(&self, context: &Context, rule: Rule<'_>) -> Result<(), Problem> {
        self.access.permit(context, rule)
    }

    pub(crate) async fn topic_for(&self, context: &Context, name: &str, action: Action) -> Result<Rc<Topic>, Problem> {
        self.access.topic_for(context, name, action).await
    }

    pub(crate) async fn topic_within(
        &self,
        context: &Context,
        name: &str,
        action: Action,
        scope: Scope<'_>,
    ) -> Result<Rc<Topic>, Problem> {
        self.access.topic_within(context, name, action, scope).await
    }

    pub(crate) fn record_of(&self, context: &Context, action: &str, subject: &str, details: Value) -> Option<Record> {
        self.access.audit.record_of(context, action, subject, details)
    }
}
