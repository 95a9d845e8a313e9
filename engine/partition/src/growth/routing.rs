//! Whether a batch that is not a repeat belongs in the partition that it was sent to.
//!
//! [`Code::Misrouted`] makes its sender put the events elsewhere. So it is said only of a batch that no leader has stored
//! or will store.

use weirline_control::{Order, Topic};
use weirline_core::{Code, Core, Problem};
use weirline_record::{Attributes, Batch, KeyHasher, Offset, PartitionId, partition_for_identity};

use super::marks;
use crate::replicas::Replica;

/// What is known of how a batch came to its partition. The numbers are those of the topic's routings.
#[derive(Clone, Copy, Default)]
pub(crate) enum Routed {
    /// By a part of this cluster.
    #[default]
    Trusted,
    /// Its sender chose by this routing, and tells its repeats by that. No later routing takes it.
    By(u32),
    /// Each event was at home under this one.
    Checked(u32),
    /// One was not, but the view that said so may have been behind.
    Doubted,
    /// It is the rest of a release of scheduled events that began before their keys moved.
    Late,
}

/// The partition that a producer should have sent an event to, if that is not `partition`.
#[inline]
pub fn other_home(topic: &Topic, partition: PartitionId, event: Attributes<'_>) -> Option<PartitionId> {
    let count = topic.partition_count();
    if let Some(key) = event.partition_key() {
        let place = |hash: KeyHasher| hash.partition(key.as_bytes(), count);
        // A producer that began before the hash was changed goes on with the one that it has.
        let is_of_other_hash =
            || topic.settings.order == Order::Partition && KeyHasher::ALL.map(place).contains(&partition);
        return Some(place(topic.settings.key_hash)).filter(|&home| home != partition && !is_of_other_hash());
    }
    if topic.growths.is_empty() || topic.settings.dedup_window_ms == 0 {
        return None;
    }
    let place = |count| partition_for_identity(event.source(), event.id(), count);
    let is_of_old_count = || topic.growths.iter().any(|growth| place(growth.partitions_before()) == partition);
    Some(place(count)).filter(|&home| home != partition && is_of_old_count())
}

/// Where a partition ended at its topic's last growth.
pub(crate) fn last_end(topic: &Topic, partition: PartitionId) -> Offset {
    topic.growths.last().and_then(|growth| growth.ends.get(partition.0 as usize)).copied().unwrap_or_default()
}

#[inline]
pub(crate) fn check(
    core: &Core,
    topic: &Topic,
    replica: &Replica,
    batch: &Batch,
    routed: Routed,
) -> Result<(), Problem> {
    if marks::is_paused(core, replica) {
        return Err(marks::paused(core, replica.id));
    }
    let (number, partition) = (topic.routing().number, replica.id.partition);
    let problem = match routed {
        Routed::Late => return Ok(()),
        Routed::By(used) | Routed::Checked(used) if used >= number => return Ok(()),
        Routed::Trusted | Routed::Checked(_) if topic.growths.is_empty() => return Ok(()),
        Routed::By(_) => misrouted(topic, "its events were shared out before the topic was changed"),
        _ if batch.is_kafka() => return check_records(topic, partition, batch),
        _ => {
            let stray = |(event, index)| Some((other_home(topic, partition, event)?, index));
            let Some((home, index)) = batch.iter().zip(0..).find_map(stray) else { return Ok(()) };
            if topic.growths.is_empty() {
                let detail = format!("its partitionkey belongs to partition {home}, not {partition}");
                return Err(Problem::new(Code::InvalidEvent, detail).at_event(index));
            }
            // It names no event in the usual way, for a producer would take that one out and send the rest.
            misrouted(topic, &format!("one of its events belongs to partition {home}, not {partition}"))
        }
    };
    #[cfg(feature = "planted-faults")]
    if super::planted::TAKE_MISROUTED_BATCHES.get() {
        return Ok(());
    }
    // A leader that was deposed before the mark does not know what its successors have stored.
    if replica.group.end_offset() < last_end(topic, partition) {
        return Err(core.leaders.not_leader(replica.id));
    }
    Err(problem)
}

fn misrouted(topic: &Topic, cause: &str) -> Problem {
    let (name, count) = (&topic.name, topic.partition_count());
    let advice = "look the topic up again, or open a new producer";
    Problem::new(Code::Misrouted, format!("topic {name:?} now has {count} partitions, and {cause}; {advice}"))
}

/// A Kafka producer's choice stands, once the topic shows that. Its retry sees to it.
fn check_records(topic: &Topic, partition: PartitionId, batch: &Batch) -> Result<(), Problem> {
    let is_stray = |key: &[u8]| !key.is_empty() && topic.partition_of_key(key).is_some_and(|home| home != partition);
    let has_stray = |event: Attributes<'_>| {
        let keys = [event.kafka().and_then(|fields| fields.key), event.partition_key().map(str::as_bytes)];
        keys.into_iter().flatten().any(is_stray)
    };
    match batch.iter().any(has_stray) {
        true => Err(Problem::unavailable(format!("topic {:?} has just been given more partitions", topic.name))),
        false => Ok(()),
    }
}
