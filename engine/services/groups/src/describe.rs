//! The question for a group's members, and for the topics in which it keeps something.

use serde::{Deserialize, Serialize};
use weirline_broker::service::cursors::{ConsumerGroupId, Query, Reading};
use weirline_record::TopicId;

use crate::Membership;
use crate::grants::{kept_topics, living};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Describe(pub ConsumerGroupId);

impl Query for Describe {
    const NAME: &'static str = "groups.describe";
    type Answer = Option<(Membership, Vec<TopicId>)>;

    fn answer(self, reading: Reading<'_>) -> Self::Answer {
        living(reading.cursors, self.0).map(|group| (group.membership.clone(), kept_topics(group)))
    }
}
