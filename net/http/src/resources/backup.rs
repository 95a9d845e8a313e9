//! Backup and restore. The bodies are the engine's own checksummed parts, which `weirline backup` keeps.

use bytes::Bytes;
use weirline_backup::{GroupId, MAX_PIECE_BYTES, MAX_SNAPSHOT_BYTES};
use weirline_record::{Offset, PartitionId, TopicId};

use super::Outcome;
use crate::answer;
use crate::call::Call;
use crate::fault::{Fault, Kind};
use crate::upload::Limit;

pub(crate) const MEDIA_TYPE: &str = "application/octet-stream";

pub(crate) async fn snapshot(call: &mut Call) -> Outcome {
    let id = call.query_number("backup")?;
    Ok(answer::whole(MEDIA_TYPE, call.services().backups.snapshot(call.context(), id).await?))
}

pub(crate) async fn export(call: &mut Call) -> Outcome {
    let group = call.query("log").and_then(|log| {
        let (topic, partition) = log.split_once('-')?;
        Some(GroupId { topic: TopicId(topic.parse().ok()?), partition: PartitionId(partition.parse().ok()?) })
    });
    let (Some(group), Some(until)) = (group, call.query_number("until")?) else {
        return Err(Fault::new(Kind::InvalidParameter, "log (such as 2-0) and until are both needed"));
    };
    let offsets = Offset(call.query_number("offset")?.unwrap_or(0))..Offset(until);
    let rewrites = call.query_number("rewrites")?;
    Ok(answer::whole(MEDIA_TYPE, call.services().backups.export(call.context(), group, offsets, rewrites).await?))
}

pub(crate) async fn report(call: &mut Call) -> Outcome {
    let progress = body(call, MAX_PIECE_BYTES).await?;
    call.services().backups.report(call.context(), &progress).await?;
    Ok(answer::no_content())
}

pub(crate) async fn begin_topic(call: &mut Call) -> Outcome {
    let topic = call.topic().into_owned();
    let (name, snapshot) = (call.query("as").unwrap_or_else(|| topic.clone()), body(call, MAX_SNAPSHOT_BYTES).await?);
    Ok(answer::whole(MEDIA_TYPE, call.services().restores.begin_topic(call.context(), snapshot, &topic, &name).await?))
}

pub(crate) async fn begin(call: &mut Call) -> Outcome {
    let snapshot = body(call, MAX_SNAPSHOT_BYTES).await?;
    call.services().restores.begin(call.context(), snapshot).await?;
    Ok(answer::no_content())
}

pub(crate) async fn import(call: &mut Call) -> Outcome {
    let piece = body(call, MAX_PIECE_BYTES).await?;
    call.services().restores.import(call.context(), piece).await?;
    Ok(answer::no_content())
}

pub(crate) async fn finish(call: &mut Call) -> Outcome {
    let snapshot = body(call, MAX_SNAPSHOT_BYTES).await?;
    match call.query_number("topic_id")? {
        Some(topic) => call.services().restores.finish_topic(call.context(), snapshot, TopicId(topic)).await?,
        None => call.services().restores.finish(call.context(), snapshot).await?,
    }
    Ok(answer::no_content())
}

pub(crate) async fn hold(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.services().restores.hold(call.context()).await?))
}

pub(crate) async fn resume(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.services().restores.resume(call.context()).await?))
}

async fn body(call: &mut Call, bytes: usize) -> Result<Bytes, Fault> {
    let limit = Limit { bytes, setting: "one part of a backup", always_reserve: false };
    call.body(limit).await
}
