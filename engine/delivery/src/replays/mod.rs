//! Delivering a range of time again, to one subscription, beside its cursors and without moving them.
//!
//! The events take the lane of replayed dead letters, so they have the usual order, retries and dead letters.

mod api;
mod steps;

use std::collections::BTreeMap;
use std::rc::Rc;

use futures_util::future::try_join;
use serde_json::json;
use weirline_access::{Action, Context};
use weirline_control::delivery::{Command, NO_FILTERS, Outcome, Refusal, ReplayPlan, Start};
use weirline_core::{Code, Problem};
use weirline_cursor_groups::Host;
use weirline_record::SubscriptionId;
use weirline_record::time::format_rfc3339;

pub use self::api::{ReplayRequest, ReplayState, ReplayView};
pub(crate) use self::steps::{tend, unfinished};
use crate::checks::{checked_filters, parse_start};
use crate::parts::{Parts, refused};

pub(crate) fn answer_queries(host: &Rc<Host>) {
    host.answer::<steps::CountUnsettled>();
}

pub struct Replays(pub(crate) Rc<Parts>);

impl Replays {
    /// Once this has answered, the replay is durable.
    pub async fn start(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        request: ReplayRequest,
    ) -> Result<ReplayView, Problem> {
        let parts = &*self.0;
        let target = parts.target(context, topic, name, Action::Subscribe).await?;
        let ReplayRequest { from, to, filters, subscriber, topic } = request;
        let (first, last) = (parse_start("from", &from)?, parse_start("to", to.as_deref().unwrap_or("latest"))?);
        if let (Start::Time(first), Start::Time(last)) = (first, last)
            && first >= last
        {
            return Err(Problem::invalid("from must be before to"));
        }
        let created_ms = parts.core.runtime.wall_ms();
        if first == Start::Latest || first.not_before_ms(0) > created_ms {
            let now = format_rfc3339(created_ms);
            return Err(Problem::invalid(format!("from must be in the past; the node's clock says {now}")));
        }
        let filters = checked_filters(&parts.settings, filters)?.unwrap_or_else(|| NO_FILTERS.to_owned());
        let details = json!({"from": from, "to": to, "filters": filters, "subscriber": subscriber, "topic": topic});
        let logs = parts.chosen_logs(&target, topic.as_deref()).await?;
        let subscriber = parts.chosen_subscriber(&target, subscriber.as_deref()).await?;
        if parts.core.view.state().delivery.subscription(target.id).is_some_and(|it| it.subscribers.is_empty()) {
            return Err(Problem::new(Code::Conflict, "the subscription has no subscriber to replay to"));
        }
        let (starts, ends) = try_join(parts.offsets_at(&logs, first), parts.offsets_at(&logs, last)).await?;
        let ranges = starts.into_iter().zip(ends).map(|(start, end)| start.0..end.0);
        let offsets = logs.iter().map(|&(number, _)| number).zip(ranges).collect();
        let plan = ReplayPlan { subscriber, topic, from: first, to: last, filters, created_ms, offsets };
        let record = parts.access.audit.record_of(context, "replay.started", &parts.subject(&target), details);
        match parts.propose(Command::BeginReplay(target.id, plan), record).await? {
            Outcome::Step(id) => self.carried_out(target.id, id).await,
            outcome => refused(outcome),
        }
    }

    /// Those that are under way and the last that have ended, the latest first.
    pub async fn list(&self, context: &Context, topic: &str, name: &str) -> Result<Vec<ReplayView>, Problem> {
        let target = self.0.target(context, topic, name, Action::Inspect).await?;
        let _ = self.0.core.control.try_catch_up().await;
        self.show(target.id, &steps::unsettled(&self.0, target.id).await?)
    }

    pub async fn get(&self, context: &Context, topic: &str, name: &str, id: u64) -> Result<ReplayView, Problem> {
        one(self.list(context, topic, name).await?, id)
    }

    /// Drops what is left of a replay. One that has ended stays as it is.
    pub async fn cancel(&self, context: &Context, topic: &str, name: &str, id: u64) -> Result<ReplayView, Problem> {
        let parts = &*self.0;
        let target = parts.target(context, topic, name, Action::Subscribe).await?;
        parts.core.control.catch_up().await?;
        let found = one(self.show(target.id, &steps::unsettled(parts, target.id).await?)?, id)?;
        if found.state != ReplayState::Running {
            return Ok(found);
        }
        let record =
            parts.access.audit.record_of(context, "replay.cancelled", &parts.subject(&target), json!({"id": id}));
        let command = Command::CancelReplay { subscription: target.id, id, unsettled: found.remaining };
        match parts.propose(command, record).await? {
            Outcome::Done => self.carried_out(target.id, id).await,
            outcome => refused(outcome),
        }
    }

    /// Shows a replay whose change has been committed. An error would make the caller ask for a second one, so if the
    /// cursor groups do not answer, the upkeep is left to tell them.
    async fn carried_out(&self, subscription: SubscriptionId, id: u64) -> Result<ReplayView, Problem> {
        if let Err(problem) = steps::tell_all(&self.0, subscription).await {
            tracing::debug!(%problem, "a replay waits for its cursor groups");
        }
        one(self.show(subscription, &BTreeMap::new())?, id).map_err(Problem::with_unknown_outcome)
    }

    fn show(&self, subscription: SubscriptionId, unsettled: &BTreeMap<u64, u64>) -> Result<Vec<ReplayView>, Problem> {
        let state = self.0.core.view.state();
        let found = state.delivery.subscription(subscription).ok_or(Refusal::NoSuchSubscription)?;
        Ok(found.replays.iter().rev().map(|it| ReplayView::of(found, it, unsettled.get(&it.id).copied())).collect())
    }
}

fn one(views: Vec<ReplayView>, id: u64) -> Result<ReplayView, Problem> {
    Ok(views.into_iter().find(|view| view.id == id).ok_or(Refusal::NoSuchReplay)?)
}
