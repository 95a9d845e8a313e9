//! Dead letters. Each subscription has a log of them, made at its first; its cursors know which records count.

mod listing;
mod log;
mod pointers;
mod quota;
mod record;
mod search;
mod steps;

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use serde_json::{Value, json};
use weirline_access::{Action, Context};
use weirline_control::State;
use weirline_control::delivery::{Command, Outcome};
use weirline_core::{Code, Problem};
use weirline_cursor_groups::Host;
use weirline_cursors::{CursorId, RangeSet, Selection};
use weirline_record::{Epoch, Offset, PartitionId};

pub(crate) use self::log::{append_letters, read_letters};
pub(crate) use self::quota::Allowance;
pub use self::record::LetterRecord;
pub use self::search::mentions;
use self::search::{Search, Wanted};
pub(crate) use self::steps::carry_out_next;
use crate::parts::{Parts, number_in, refused};
use crate::{
    DeadLetter, DeadLetterPage, DeadLetterQuery, DeadLetterReasons, DeadLetterSelection, PurgeAnswer, ReplayAnswer,
};

const SELECTED_OFFSETS: usize = 10_000;
/// The most ranges of records that one step names.
const STEP_RANGES: usize = 10_000;

/// Events of a partition that are about to become dead letters, unless their epoch ends first.
pub struct Doomed {
    pub cursor: CursorId,
    pub epoch: Epoch,
    pub reasons: Vec<(Offset, Arc<str>)>,
}

pub(crate) type Forewarning = Box<dyn Fn(&State, Doomed) -> Option<weirline_control::Command>>;

pub(crate) fn answer_queries(host: &Rc<Host>) {
    host.answer::<pointers::ListLetters>();
    host.answer::<pointers::ListRecords>();
}

pub struct DeadLetters {
    pub(crate) parts: Rc<Parts>,
    /// Shared with the sessions, which call it.
    pub(crate) forewarning: Rc<OnceCell<Forewarning>>,
}

impl DeadLetters {
    /// The dead letter of the event at `place`. Unless the mode is `load_balance`, its subscriber must be named,
    /// and with many topics so must its topic.
    pub async fn get(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        subscriber: Option<&str>,
        place: (Option<&str>, PartitionId, Offset),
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

    /// The newest dead letters, or those among them that mention `search`, grouped by reason.
    pub async fn reasons(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        subscriber: Option<&str>,
        search: Option<String>,
    ) -> Result<DeadLetterReasons, Problem> {
        listing::reasons(&self.parts, context, (topic, name), subscriber, search).await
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
        request: DeadLetterSelection,
        replay: bool,
    ) -> Result<u64, Problem> {
        let DeadLetterSelection {
            subscriber,
            topic: chosen,
            partition,
            offsets,
            search,
            reason,
            from_sequence,
            until_sequence,
            at_most,
        } = request;
        let parts = &self.parts;
        let target = parts.target(context, topic, name, Action::Subscribe).await?;
        if offsets.as_ref().is_some_and(|offsets| offsets.len() > SELECTED_OFFSETS) {
            return Err(Problem::new(
                Code::TooLarge,
                format!("a selection can have at most {SELECTED_OFFSETS} offsets"),
            ));
        }
        let logs = match partition.is_some() || offsets.is_some() {
            true => parts.logs_of_one_topic(&target, chosen.as_deref()).await?,
            false => parts.chosen_logs(&target, chosen.as_deref()).await?,
        };
        let mut details = json!({"subscriber": subscriber, "partition": partition, "offsets": offsets});
        // The text of a search may be an event's data, which the audit trail never holds.
        let narrowing = [
            ("topic", chosen.as_deref().map(Value::from)),
            ("searched", search.as_ref().or(reason.as_ref()).map(|_| json!(true))),
            ("from_sequence", from_sequence.map(Value::from)),
            ("until_sequence", until_sequence.map(Value::from)),
        ];
        for (name, value) in narrowing.into_iter().filter_map(|(name, value)| Some((name, value?))) {
            details[name] = value;
        }
        let subscriber = parts.chosen_subscriber(&target, subscriber.as_deref()).await?;
        let partition = partition.map(|partition| number_in(&logs, partition)).transpose()?;
        let among: Option<BTreeSet<_>> = chosen.map(|_| logs.iter().map(|&(number, _)| number).collect());
        let (selection, wanted) = (Selection { subscriber, partition, offsets }, Wanted::of(search, reason));
        let mut portions = vec![None];
        if wanted.is_some() || among.is_some() || from_sequence.or(until_sequence).or(at_most).is_some() {
            let sequences = from_sequence.unwrap_or(0)..until_sequence.unwrap_or(u64::MAX);
            let search = Search::of(parts, &target, (selection.clone(), among), sequences).await?;
            portions = in_portions(&search.select(wanted, at_most).await?);
        }

        let (action, mut taken) = (if replay { "deadletters.replayed" } else { "deadletters.purged" }, 0);
        for (at, records) in portions.into_iter().enumerate() {
            let record = parts.access.audit.record_of(context, action, &parts.subject(&target), details.clone());
            let (selection, record) = (selection.clone(), record.map(Box::new));
            let begin = Command::BeginStep { subscription: target.id, selection, records, replay, record };
            let number = parts.propose(begin, None).await.and_then(|outcome| match outcome {
                Outcome::Step(number) => Ok(number),
                outcome => refused(outcome),
            });
            let number = number.map_err(|problem| if at > 0 { problem.with_unknown_outcome() } else { problem })?;
            taken += steps::see_through(parts, target.id, number).await.map_err(Problem::with_unknown_outcome)?;
        }
        Ok(taken)
    }
}

/// What each step takes.
fn in_portions(records: &RangeSet) -> Vec<Option<RangeSet>> {
    let portion = |ranges: &[Range<u64>]| {
        let mut portion = RangeSet::default();
        ranges.iter().for_each(|range| portion.insert(range.clone()));
        Some(portion)
    };
    Vec::from_iter(records.ranges()).chunks(STEP_RANGES).map(portion).collect()
}
