//! The shard's ways to its partitions.

use std::time::Duration;

use weirline_core::Problem;
use weirline_partition::{Appended, Chunk, LogState};
use weirline_record::{Batch, Offset};
use weirline_replica::GroupId;

use crate::shard::Shard;

impl Shard {
    pub(crate) async fn append(&self, group: GroupId, batch: Batch) -> Result<Appended, Problem> {
        self.partitions.writer.append(group, batch).await
    }

    pub(crate) async fn read(&self, group: GroupId, from: Offset, max_bytes: usize) -> Result<Chunk, Problem> {
        self.partitions.reader.read(group, from, max_bytes).await
    }

    pub(crate) async fn read_latest(&self, group: GroupId, from: Offset, max_bytes: usize) -> Result<Chunk, Problem> {
        self.partitions.reader.read_latest(group, from, max_bytes).await
    }

    pub(crate) async fn wait_for_events(&self, group: GroupId, past: Offset, limit: Duration) -> Offset {
        self.partitions.reader.wait_for_events(group, past, limit).await
    }

    pub(crate) async fn describe(&self, group: GroupId, limit: Duration) -> Result<LogState, Problem> {
        self.partitions.reader.describe(group, limit).await
    }

    pub(crate) async fn latest_end(&self, group: GroupId) -> Result<Offset, Problem> {
        self.partitions.reader.latest_end(group).await
    }

    pub(crate) async fn bounds(&self, group: GroupId) -> Result<(Offset, Offset), Problem> {
        self.partitions.reader.bounds(group).await
    }

    pub(crate) async fn offset_at_time(&self, group: GroupId, time_ms: u64) -> Result<Offset, Problem> {
        self.partitions.reader.offset_at_time(group, time_ms).await
    }
}
