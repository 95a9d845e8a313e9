//! Carrying out a replay or a purge in every cursor group of its subscription.
//!
//! The control group holds the step until all have, and each takes it once. So whoever asked may die at any point, and
//! another node finishes it.

use futures_util::future::try_join_all;
use weirline_control::delivery::{self, PendingStep, Refusal};
use weirline_core::{Problem, unexpected};
use weirline_cursors::{Command, Outcome};
use weirline_record::SubscriptionId;

use crate::parts::Parts;

/// Finishes the steps up to that of `number`, and says how many letters that one took.
pub(super) async fn see_through(parts: &Parts, id: SubscriptionId, number: u64) -> Result<u64, Problem> {
    loop {
        {
            let state = parts.core.view.state();
            let steps = &state.delivery.subscription(id).ok_or(Refusal::NoSuchSubscription)?.steps;
            if steps.finished() >= number || steps.next().is_none() {
                return steps.count_of(number).ok_or_else(|| Problem::unavailable("it is done, but its count is lost"));
            }
        }
        carry_out_next(parts, id).await?;
    }
}

pub(crate) async fn carry_out_next(parts: &Parts, subscription: SubscriptionId) -> Result<(), Problem> {
    let next = {
        let state = parts.core.view.state();
        state.delivery.subscription(subscription).and_then(|found| found.steps.next().cloned())
    };
    let Some(PendingStep { step, record }) = next else { return Ok(()) };
    let take = async |group| match parts.groups.commit(group, Command::TakeLetters(step.clone())).await? {
        (Outcome::Count(count), _) => Ok(count),
        _ => unexpected(),
    };
    let count = try_join_all(parts.groups.of_subscription(subscription).into_keys().map(take)).await?.into_iter().sum();
    // It is refused if another has finished it meanwhile.
    parts.propose(delivery::Command::FinishStep { subscription, number: step.number, count }, record).await.map(drop)
}
