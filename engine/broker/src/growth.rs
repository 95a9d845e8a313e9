//! A PUT's part in giving a topic more partitions: it begins the growth, which the leaders carry out, and waits for the end.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use weirline_control::Growth;
use weirline_core::{Core, Problem};
use weirline_partition::Reader;
use weirline_record::{Offset, TopicId};

const ASKED_AT_ONCE: usize = 512;
const LIMIT: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
#[schemars(rename = "Growth")]
pub struct GrowthView {
    /// How many the topic had before.
    pub partitions: u32,
    /// Where each of those ended. A key's later events may be in another partition.
    pub ends: Vec<Offset>,
    /// RFC 3339.
    pub at: String,
}

impl From<&Growth> for GrowthView {
    fn from(growth: &Growth) -> GrowthView {
        let at = weirline_record::time::format_rfc3339(growth.at_ms);
        GrowthView { partitions: growth.partitions_before(), ends: growth.ends.clone(), at }
    }
}

/// Publishes wait while a topic grows, so no growth begins that is plainly going to fail.
pub(crate) async fn check_leaders(core: &Core, reader: &Reader, topic: TopicId) -> Result<(), Problem> {
    core.control.catch_up().await?;
    let Some(topic) = core.view.state().topics.get(topic).cloned() else { return Ok(()) };
    let ends = stream::iter(topic.groups()).map(|group| reader.latest_end(group)).buffer_unordered(ASKED_AT_ONCE);
    ends.try_for_each(|_| std::future::ready(Ok(()))).await.map_err(|problem| {
        Problem::unavailable(format!("a topic gets more partitions only while all of them work: {}", problem.detail))
    })
}

/// Ends well if the topic has `partitions`, or is gone.
pub(crate) async fn await_end(core: &Core, topic: TopicId, partitions: u32) -> Result<(), Problem> {
    let is_short = || core.view.state().topics.get(topic).is_some_and(|it| it.partition_count() < partitions);
    let has_ended = || !is_short() || core.view.state().topics.growing(topic).is_none();
    if core.runtime.timeout(LIMIT, core.view.applied.until(has_ended)).await.is_none() {
        let detail = "the topic is still being given more partitions; look at it again";
        return Err(Problem::unavailable(detail).with_unknown_outcome());
    }
    match is_short() {
        true => Err(Problem::unavailable(
            "the topic keeps its number of partitions, because one of them has no leader or no room on its disk; any \
             other setting has been changed",
        )),
        false => Ok(()),
    }
}
