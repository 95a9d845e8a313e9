//! The one way to follow a log: wait for its end to move, then read on.

use std::rc::Rc;
use std::time::Duration;

use weirline_record::Offset;
use weirline_replica::GroupId;

use crate::{Chunk, Reader};

/// The wait after a read that failed, or that met a replica which is behind.
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// A position in a partition. It works on any core, through changes of leader and moves of replicas.
pub struct Follower {
    reader: Rc<Reader>,
    group: GroupId,
    position: Offset,
}

impl Follower {
    pub(crate) fn new(reader: Rc<Reader>, group: GroupId, position: Offset) -> Follower {
        Follower { reader, group, position }
    }

    /// The first offset that has not been read.
    pub fn position(&self) -> Offset {
        self.position
    }

    pub fn seek(&mut self, position: Offset) {
        self.position = position;
    }

    /// The partition's end, once it is beyond the position. `None` after `limit`, or sooner if no replica answers.
    pub async fn grown(&self, limit: Duration) -> Option<Offset> {
        Some(self.reader.wait_for_events(self.group, self.position, limit).await).filter(|&end| end > self.position)
    }

    /// Waits for the partition to grow, reads, and moves past what it gives and what retention has deleted. `None` if
    /// there is nothing yet. It always lets other tasks run, so it can be called in a loop, and it may be dropped.
    pub async fn next(&mut self, max_bytes: usize, limit: Duration) -> Option<Chunk> {
        let runtime = &self.reader.core.runtime;
        runtime.yield_now().await;
        self.grown(limit).await?;
        match self.reader.read(self.group, self.position, max_bytes).await {
            Ok(chunk) => {
                if chunk.next_offset > self.position {
                    self.position = chunk.next_offset;
                    return Some(chunk);
                }
            }
            Err(problem) => tracing::debug!(%problem, "a partition could not be followed, and is read again"),
        }
        runtime.sleep(RETRY_DELAY).await;
        None
    }
}
