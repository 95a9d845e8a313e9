//! Joins a task's positions with the events that they point to.

use std::collections::BTreeMap;

use weirline_broker::service::{Chunk, GroupId};
use weirline_broker::{Broker, Problem};
use weirline_control::agents::{self as stored, BYTES_PER_TASK, Mark, POSITIONS_PER_TASK, Position};
use weirline_record::time::format_rfc3339;
use weirline_record::{Event, Offset, TopicId};

use super::events::{self, Content};
use super::{Artifact, Message, Role, Status, Task, TaskId, Update};

const READ_BYTES: usize = 32 << 10;

/// How much of a task to show.
#[derive(Clone, Copy, Debug)]
pub struct Detail {
    /// The most messages of its history, the latest ones. `None` is all.
    pub history: Option<usize>,
    pub artifacts: bool,
}

/// Some of a task's positions, copied out of the store.
pub(super) struct Excerpt {
    pub group: GroupId,
    pub id: TaskId,
    pub context: String,
    pub positions: Vec<Position>,
}

/// The events at these rising offsets, all committed. One that retention or a repair has taken is left out.
pub(super) async fn events_at(
    broker: &Broker,
    group: GroupId,
    offsets: &[Offset],
) -> Result<BTreeMap<Offset, Event>, Problem> {
    let (mut found, mut wanted) = (BTreeMap::new(), offsets);
    while let Some(&first) = wanted.first() {
        let reach = |chunk: &Chunk| {
            let end = chunk.batches.last().map(|last| last.offset + u64::from(last.batch.count()));
            end.unwrap_or(chunk.start_offset)
        };
        let mut chunk = broker.logs().read(group, first, READ_BYTES).await?;
        if reach(&chunk) <= first {
            chunk = broker.logs().read_latest(group, first, READ_BYTES).await?;
        }
        let (reached, rest) = wanted.split_at(wanted.partition_point(|&offset| offset < reach(&chunk)));
        if reached.is_empty() {
            return Err(Problem::unavailable(format!("{} is behind the task store", broker.logs().name_of(group))));
        }
        // Copies, since a task's events lie scattered and each would keep a whole read alive.
        let events = chunk.events_from(first).filter(|(offset, _)| reached.binary_search(offset).is_ok());
        found.extend(events.filter_map(|(offset, event)| Some((offset, event.ok()?.view().to_event()))));
        wanted = rest;
        broker.runtime().yield_now().await;
    }
    Ok(found)
}

impl Excerpt {
    pub(super) fn new(topic: TopicId, id: &TaskId, task: &stored::Task, positions: &[Position]) -> Excerpt {
        let group = GroupId { topic, partition: task.partition };
        Excerpt { group, id: id.clone(), context: task.context.to_string(), positions: positions.to_vec() }
    }

    async fn read(&self, broker: &Broker, positions: &[Position]) -> Result<BTreeMap<Offset, Event>, Problem> {
        events_at(broker, self.group, &positions.iter().map(|position| position.offset).collect::<Vec<_>>()).await
    }

    /// What each position tells those who watch the task, with its event.
    pub(super) async fn updates(&self, broker: &Broker) -> Result<Vec<(Position, Option<Event>, Update)>, Problem> {
        let events = self.read(broker, &self.positions).await?;
        let update = |position: &Position| {
            let event = events.get(&position.offset);
            let mut update = self.update(position, event)?;
            if let (true, Update::StatusUpdate { status, .. }) = (position.mark.opens_turn(), &mut update) {
                status.message = None;
            }
            Some((*position, event.cloned(), update))
        };
        Ok(self.positions.iter().filter_map(update).collect())
    }

    /// The task as it was at the last of the positions, which must begin with its first.
    pub(super) async fn task(&self, broker: &Broker, detail: Detail) -> Result<Task, Problem> {
        let mut positions = shown(&self.positions);
        let current = positions.iter().rfind(|position| position.mark.state().is_some()).copied();
        let current = current.expect("a task begins with a message");
        positions.retain(|position| match position.mark {
            Mark::Artifact => detail.artifacts,
            _ => detail.history != Some(0) || *position == current,
        });
        let events = self.read(broker, &positions).await?;
        let (mut artifacts, mut history, mut latest) = (Vec::new(), Vec::new(), None);
        for position in &positions {
            match self.update(position, events.get(&position.offset)) {
                Some(Update::ArtifactUpdate { artifact, append, .. }) => add(&mut artifacts, artifact, append),
                Some(Update::StatusUpdate { mut status, .. }) => {
                    history.extend(status.message.clone());
                    status.message.take_if(|_| position.mark.opens_turn());
                    latest = Some(status);
                }
                _ => {}
            }
        }
        history.drain(..history.len().saturating_sub(detail.history.unwrap_or(usize::MAX)));
        Ok(Task {
            id: self.id.clone(),
            context_id: self.context.clone(),
            status: latest.expect("the current status is always kept"),
            artifacts: detail.artifacts.then_some(artifacts),
            history,
        })
    }

    /// The message of a position that opens a turn is the client's. A status outlives the loss of its event.
    fn update(&self, position: &Position, event: Option<&Event>) -> Option<Update> {
        let (task_id, context_id) = (self.id.clone(), self.context.clone());
        let event = event.map(Event::view);
        let said = |text| (Some(Message::of_text(text)), None);
        let (message, metadata) = match (position.mark, event.map(events::content)) {
            (Mark::Overflow, _) => said(format!(
                "the task is over its limit of {POSITIONS_PER_TASK} events or {BYTES_PER_TASK} bytes, or its agent is full"
            )),
            (Mark::Invalid, Some(Err(cause))) => said(format!("a worker sent an event that is not valid: {cause}")),
            (_, Some(Ok(Content::Input(input)))) => (Some(input.message), None),
            (_, Some(Ok(Content::Report(report)))) => (report.message, report.metadata),
            (_, Some(Ok(Content::Reply(message)))) => (Some(message), None),
            (_, Some(Ok(Content::Chunk(events::Chunk { artifact, append, last_chunk, metadata })))) => {
                let (append, last_chunk) = (append.unwrap_or(false), last_chunk.unwrap_or(false));
                return Some(Update::ArtifactUpdate { task_id, context_id, artifact, append, last_chunk, metadata });
            }
            (_, Some(Err(_)) | None) => (None, None),
        };
        let message = message.map(|mut message| {
            if message.message_id.is_empty() {
                message.message_id = format!("{task_id}.{}", position.offset);
            }
            message.role.get_or_insert(Role::Agent);
            Message { task_id: Some(task_id.to_string()), context_id: Some(context_id.clone()), ..message }
        });
        let status = Status { state: position.mark.state()?, message, timestamp: format_rfc3339(position.time_ms) };
        Some(Update::StatusUpdate { task_id, context_id, status, metadata })
    }
}

/// Of each turn, only the run that reported last: the one that ended it, if any did. The latest status stays whoever
/// gave it, so that a task is always shown in the state that the store has.
fn shown(positions: &[Position]) -> Vec<Position> {
    let current = positions.iter().rfind(|position| position.mark.state().is_some());
    let turns = positions.chunk_by(|_, next| !next.mark.opens_turn());
    let kept = turns.flat_map(|turn| {
        let last_run = turn.iter().rev().find_map(|position| position.run);
        turn.iter().filter(move |position| [None, last_run].contains(&position.run) || Some(*position) == current)
    });
    kept.copied().collect()
}

fn add(artifacts: &mut Vec<Artifact>, new: Artifact, append: bool) {
    match artifacts.iter_mut().rfind(|known| known.artifact_id == new.artifact_id) {
        Some(known) if append => known.parts.extend(new.parts),
        Some(known) => *known = new,
        None => artifacts.push(new),
    }
}
