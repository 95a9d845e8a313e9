//! Dead letters. Each subscription has a log of them, made at its first; its cursors know which records count.

mod listing;
mod log;
mod pointers;
mod quota;
mod record;
mod steps;

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;

use weirline_access::{Action, Context};
use weirline_control::State;
use weirline_control::delivery::{Command, Outcome, Refusal};
use weirline_core::{Code, Problem};
use weirline_cursor_groups::Host;
use weirline_cursors::{CursorId, Selection};
use weirline_record::{Epoch, Offset, PartitionId};

pub(crate) use self::log::{append_letters, read_letters};
pub(crate) use self::quota::Allowance;
pub use self::record::LetterRecord;
pub(crate) use self::steps::carry_out_next;
use crate::parts::{Parts, refused};
use crate::{DeadLetter, DeadLetterPage, DeadLetterQuery, DeadLetterSelection, PurgeAnswer, ReplayAnswer};

const SELECTED_OFFSETS: usize = 10_000;

/// Events of a partition that are about to become dead letters, unless their epoch ends first.
pub struct Doomed {
    pub cursor: CursorId,
    pub epoch: Epoch,
    pub reasons: Vec<(Offset, Arc<str>)>,
}

pub(crate) type Forewarning = Box<dyn Fn(&State, Doomed) -> Option<weirline_control::Command>>;

pub(crate) fn answer_queries(host: &Rc<Host>) {
    host.answer::<pointers::ListLetters>();
}

pub struct DeadLetters {
    pub(crate) parts: Rc<Parts>,
    /// Shared with the sessions, which call it.
    pub(crate) forewarning: Rc<OnceCell<Forewarning>>,
}

impl DeadLetters {
    /// The dead letter of the event at `place`. Unless the mode is `load_balance`, its subscriber must be named.
    pub async fn get(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        subscriber: Option<&str>,
        place: (PartitionId, Offset),
    ) -> Result<DeadLetter, Problem> {
        listing::one(&self.parts, context, (topic, name), subscriber, place).await
    }

    /// One page of dead letters.
    pub async fn list(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        query: DeadLetterQuery,
    ) -> Result<DeadLetterPage, Problem> {
        listing::page(&self.parts, context, (topic, name), query).await
    }

    /// Delivers dead letters again, from their first attempt, to the subscriber that failed them and no other.
    pub async fn replay(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        selection: DeadLetterSelection,
    ) -> Result<ReplayAnswer, Problem> {
        Ok(ReplayAnswer { replayed: self.take(context, topic, name, selection, true).await? })
    }

    pub async fn purge(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        selection: DeadLetterSelection,
    ) -> Result<PurgeAnswer, Problem> {
        Ok(PurgeAnswer { purged: self.take(context, topic, name, selection, false).await? })
    }

    /// Has the command that `forewarn` gives, if any, committed before this core records dead letters. It may be
    /// committed twice. The first call counts.
    pub fn forewarn(&self, forewarn: impl Fn(&State, Doomed) -> Option<weirline_control::Command> + 'static) {
        self.forewarning.get_or_init(|| Box::new(forewarn));
    }

    async fn take(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        DeadLetterSelection { subscriber, partition, offsets }: DeadLetterSelection,
        replay: bool,
    ) -> Result<u64, Problem> {
        let parts = &self.parts;
        let target = parts.target(context, topic, name, Action::Subscribe).await?;
        if offsets.as_ref().is_some_and(|offsets| offsets.len() > SELECTED_OFFSETS) {
            return Err(Problem::new(
                Code::TooLarge,
                format!("a selection can have at most {SELECTED_OFFSETS} offsets"),
            ));
        }
        if let Some(partition) = partition.filter(|partition| partition.0 >= target.topic.partition_count()) {
            return Err(Refusal::NoSuchPartition(partition).into());
        }
        let details = serde_json::json!({"subscriber": subscriber, "partition": partition, "offsets": offsets});
        let subscriber = parts.chosen_subscriber(&target, subscriber.as_deref()).await?;
        let action = if replay { "deadletters.replayed" } else { "deadletters.purged" };
        let record = parts.access.audit.record_of(context, action, &format!("{topic}/{name}"), details).map(Box::new);
        let selection = Selection { subscriber, partition, offsets };
        match parts.propose(Command::BeginStep { subscription: target.id, selection, replay, record }, None).await? {
            Outcome::Step(number) => {
                steps::see_through(parts, target.id, number).await.map_err(Problem::with_unknown_outcome)
            }
            outcome => refused(outcome),
        }
    }
}
