//! What one core can ask of another. Variants travel by position: add at the end.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirline_record::{Batch, NodeId, Offset};
use weirline_replica::GroupId;

use crate::Problem;
use crate::cluster::{NodeReport, Renewal};
use crate::metrics::Activity;
use crate::partition::{Appended, Found, IdsAnswer, IdsRequest, LogState, RawChunk, serve_ids};
use crate::shard::Shard;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Request {
    /// To the metadata leader.
    Renew { node: NodeId, session: u64 },
    /// To a partition's leader. `batch` has one part.
    Append {
        group: GroupId,
        dedup: crate::Dedup,
        #[serde(skip)]
        batch: Vec<Bytes>,
    },
    /// To any replica of a partition, or to its leader alone.
    Read { group: GroupId, from: Offset, max_bytes: usize, leader_only: bool },
    /// To any replica of a partition: answer once its end is beyond `past`, or after `limit`.
    WaitForEvents { group: GroupId, past: Offset, limit: Duration },
    /// To a partition's leader.
    Describe(GroupId),
    /// To a partition's leader.
    OffsetAtTime { group: GroupId, time_ms: u64 },
    /// To a node's first core.
    Admission(crate::admission::Note),
    /// To any core: its node's running totals.
    Activity,
    /// To any member: which logs does it lead, and who keeps up?
    Survey,
    /// To a partition's leader: its earliest events with this `correlationid`.
    FindFlow { group: GroupId, id: String, most: usize },
    /// To a partition's leader: its end, once a majority has confirmed that it leads.
    ConfirmedEnd(GroupId),
    /// To a partition's leader: the next piece of a backup.
    Export { group: GroupId, from: Offset, until: Offset },
    /// To a partition's leader. `piece` has one part.
    Import {
        #[serde(skip)]
        piece: Vec<Bytes>,
    },
    /// To any replica of a partition: a piece of its dedup window.
    DedupIds(IdsRequest),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Response {
    Index(u64),
    Renewed(Renewal),
    Appended(Appended),
    Chunk(RawChunk),
    Offset(Offset),
    Described(LogState),
    Activity(Box<Activity>),
    Surveyed(NodeReport),
    Flow(Found),
    /// It has one part.
    Piece {
        #[serde(skip)]
        piece: Vec<Bytes>,
    },
    DedupIds(IdsAnswer),
}

impl weirline_core::Request for Request {
    const NAME: &'static str = "broker";
    type Response = Response;

    fn payload(&mut self) -> Option<&mut Vec<Bytes>> {
        match self {
            Request::Append { batch, .. } => Some(batch),
            Request::Import { piece } => Some(piece),
            _ => None,
        }
    }

    fn response_payload(response: &mut Response) -> Option<&mut Vec<Bytes>> {
        match response {
            Response::Chunk(chunk) => Some(&mut chunk.batches),
            Response::Flow(found) => Some(&mut found.events),
            Response::Piece { piece } => Some(piece),
            Response::DedupIds(IdsAnswer::Ids { ids, .. }) => Some(ids),
            _ => None,
        }
    }
}

impl Shard {
    pub(crate) async fn serve(self: &Rc<Self>, request: Request) -> Result<Response, Problem> {
        Ok(match request {
            Request::Renew { node, session } => Response::Renewed(self.serve_renewal(node, session).await?),
            Request::Append { group, dedup, mut batch } => {
                let batch = Batch::trusted(batch.pop().unwrap_or_default())?;
                Response::Appended(self.append_here(group, batch, dedup)?.committed().await?)
            }
            Request::Read { group, from, max_bytes, leader_only } => {
                Response::Chunk(self.read_here(group, from, max_bytes, leader_only).await?)
            }
            Request::WaitForEvents { group, past, limit } => {
                Response::Offset(self.wait_here(group, past, limit).await?)
            }
            Request::FindFlow { group, id, most } => {
                Response::Flow(Box::pin(self.find_flow_here(group, &id, most)).await?)
            }
            Request::Activity => Response::Activity(self.activity().await),
            Request::Admission(note) => Response::Index(self.serve_note(note).await),
            Request::Survey => Response::Surveyed(NodeReport::of(self).await),
            Request::ConfirmedEnd(group) => Response::Offset(self.confirmed_end_here(group).await?),
            Request::Export { group, from, until } => {
                Response::Piece { piece: vec![self.export_here(group, from..until).await?.encode()] }
            }
            Request::Import { mut piece } => {
                Response::Offset(self.import_here(&piece.pop().unwrap_or_default()).await?)
            }
            Request::DedupIds(request) => Response::DedupIds(Box::pin(serve_ids(self, request)).await?),
            Request::Describe(group) => Response::Described(self.describe_here(group)?),
            Request::OffsetAtTime { group, time_ms } => {
                Response::Offset(self.offset_at_time_here(group, time_ms).await?)
            }
        })
    }
}
