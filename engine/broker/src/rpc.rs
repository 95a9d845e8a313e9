//! What one core can ask of another. Variants travel by position: add at the end.

use std::rc::Rc;

use serde::{Deserialize, Serialize};
use weirline_record::NodeId;

use crate::Problem;
use crate::cluster::{NodeReport, Renewal};
use crate::metrics::Activity;
use crate::shard::Shard;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Request {
    /// To the metadata leader.
    Renew { node: NodeId, session: u64 },
    /// To a node's first core.
    Admission(crate::admission::Note),
    /// To any core: its node's running totals.
    Activity,
    /// To any member: which logs does it lead, and who keeps up?
    Survey,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Response {
    Index(u64),
    Renewed(Renewal),
    Activity(Box<Activity>),
    Surveyed(NodeReport),
}

impl weirline_core::Request for Request {
    const NAME: &'static str = "broker";
    type Response = Response;
}

impl Shard {
    pub(crate) async fn serve(self: &Rc<Self>, request: Request) -> Result<Response, Problem> {
        Ok(match request {
            Request::Renew { node, session } => Response::Renewed(self.serve_renewal(node, session).await?),
            Request::Activity => Response::Activity(self.activity().await),
            Request::Admission(note) => Response::Index(self.serve_note(note).await),
            Request::Survey => Response::Surveyed(NodeReport::of(self).await),
        })
    }
}
