//! The replicated state of one cursor group: all that changes with an ack.
//!
//! The control group assigns each cursor to a holder, at an epoch, and says where it starts. A cursor group takes that
//! up by compare-and-set, and from then on refuses every write of another epoch, so safety needs no clock. Within an
//! epoch writes only add to what is settled, or else are numbered, so they may repeat and arrive in any order.

mod codec;
mod command;
mod consumer_groups;
mod copy;
mod cursor;
mod ids;
mod letters;
mod marks;
mod membership;
mod parked;
#[cfg(feature = "planted-faults")]
pub mod planted;
mod progress;
mod ranges;
mod reasons;
mod state;
mod subscription;

pub use codec::DecodeError;
pub use command::{
    Attempts, Command, CursorWrite, DeadLettering, FilterErrors, LetterStep, Outcome, RangeStep, Refusal, Selection,
};
pub use consumer_groups::{Committed, ConsumerGroup, ConsumerGroups, GroupCommand, GroupWrite};
pub use copy::{Copies, copy_within, reach_of};
pub use cursor::{Cursor, Origin, Record, Tenure};
pub use ids::{ConsumerGroupId, CursorId, SubscriberKey};
pub use letters::{LETTER_RUNS_PER_CURSOR, Letters, Replay, ReplayedRange};
pub use marks::{FilterEditions, MARKS_PER_CURSOR, Mark, Marks};
pub use membership::{AssignedMember, Assignment, ClassicMember, Header, Kind, Member, Membership, Phase, TopicSizes};
pub use parked::{Parked, ParkedChange, ParkedKey};
pub use progress::{Failure, Lane, Progress, Suspicion};
pub use ranges::{RangeMap, RangeSet};
pub use reasons::{REASONS_PER_LANE, Reasons};
pub use state::State;
pub use subscription::{Subscription, Tally};
