//! The latest event of a key in a compacted topic.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use weirline_access::{Access, Action, Context};
use weirline_core::{Code, Core, Problem};
use weirline_partition::{KeyEvent, latest_of_key};

#[derive(Clone, Copy)]
pub struct Keys<'a> {
    pub(crate) core: &'a Core,
    pub(crate) access: &'a Access,
}

impl Keys<'_> {
    /// The last event with this `partitionkey` that was acknowledged before the call, or a later one. `None` if there is
    /// none, or it is a deletion.
    pub async fn get(self, context: &Context, topic: &str, key: &str) -> Result<Option<KeyEvent>, Problem> {
        let id = self.access.topic_for(context, topic, Action::Consume).await?.id;
        // Otherwise it might not know of a partition that has the key.
        self.core.control.catch_up().await?;
        if self.core.view.state().topics.get(id).is_some_and(|topic| !topic.settings.compact) {
            let detail = format!("topic {topic:?} is not compacted, so it has no index of keys; set compact to true");
            return Err(Problem::new(Code::Conflict, detail));
        }
        if self.core.view.state().is_filling(id) {
            return Err(Problem::unavailable(format!("topic {topic:?} is being restored")));
        }
        let mut latest = latest_of_key(self.core, id, key.as_bytes()).await?;
        // That is how the key of a Kafka record shows if it is not text.
        if latest.is_none()
            && let Some(bytes) = key.strip_prefix("base64:").and_then(|encoded| BASE64_STANDARD.decode(encoded).ok())
        {
            let found = latest_of_key(self.core, id, &bytes).await?;
            latest =
                found.filter(|found| found.event.view().partition_key().is_none_or(|text| text.as_bytes() != bytes));
        }
        Ok(latest.filter(|found| found.event.view().head().has_data()))
    }
}
