//! The frames that a server sends.

use bytes::{BufMut, Bytes};
use weirline_record::{Events, Limits, Offset, PartitionId};

use crate::fields::{Fields, PutFields, malformed};
use crate::{DeliveryRange, Failure, Gap, Outbox, Placement, Route, Status, TopicPartition, Welcome, WireError};

const WELCOME: u8 = 129;
const ROUTE: u8 = 130;
const PUBLISHED: u8 = 131;
const ATTACHED: u8 = 132;
const RUN: u8 = 133;
const SETTLED: u8 = 134;
const GAP: u8 = 135;
const BLOCK: u8 = 136;
const SOURCE: u8 = 137;
const FAILED: u8 = 255;

/// Answers may come in any order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ServerFrame {
    Welcome(Welcome),
    Route {
        request: u64,
        route: Route,
    },
    /// The batch is durable.
    Published {
        request: u64,
        placement: Placement,
    },
    /// `shared` is set for `load_balance`, whose partitions may be held by different nodes.
    Attached {
        shared: bool,
    },
    /// `range.count` is `events.count()`.
    Run {
        range: DeliveryRange,
        events: Events,
    },
    /// A whole block, as its producer made it, for a consumer that reads those. It has `range.count` events.
    Block {
        range: DeliveryRange,
        block: Bytes,
    },
    /// One status for each range, in order, once they are durable.
    Settled {
        request: u64,
        statuses: Vec<Status>,
        /// No delivery waits for an ack, so the client may send them in groups. Without it, the frame ends after the list.
        may_gather: bool,
    },
    Gap(Gap),
    /// Holds for the runs, blocks and gaps of its stream until the next. Only a subscription over many topics has it.
    Source(TopicPartition),
    /// With request 0, the whole stream has failed, and this is its last frame.
    Failed {
        request: u64,
        failure: Failure,
    },
}

impl ServerFrame {
    pub const WELCOME: u8 = WELCOME;

    pub fn kind(&self) -> u8 {
        match self {
            ServerFrame::Welcome(_) => WELCOME,
            ServerFrame::Route { .. } => ROUTE,
            ServerFrame::Published { .. } => PUBLISHED,
            ServerFrame::Attached { .. } => ATTACHED,
            ServerFrame::Run { .. } => RUN,
            ServerFrame::Block { .. } => BLOCK,
            ServerFrame::Settled { .. } => SETTLED,
            ServerFrame::Gap(_) => GAP,
            ServerFrame::Source(_) => SOURCE,
            ServerFrame::Failed { .. } => FAILED,
        }
    }

    pub fn encode(&self, outbox: &mut Outbox) {
        let payload = match self {
            ServerFrame::Run { events, .. } => events.encoded(),
            ServerFrame::Block { block, .. } => block.clone(),
            _ => Bytes::new(),
        };
        outbox.frame(self.kind(), &payload, |out| match self {
            ServerFrame::Welcome(welcome) => welcome.write(out),
            ServerFrame::Route { request, route } => {
                out.put_u64_le(*request);
                route.write(out);
            }
            ServerFrame::Published { request, placement } => {
                out.put_u64_le(*request);
                placement.write(out);
            }
            ServerFrame::Attached { shared } => out.put_u8((*shared).into()),
            ServerFrame::Run { range, .. } | ServerFrame::Block { range, .. } => range.write(out),
            ServerFrame::Settled { request, statuses, may_gather } => {
                out.put_u64_le(*request);
                out.put_list(statuses, |out, status| out.put_u8(*status as u8));
                if *may_gather {
                    out.put_u8(1);
                }
            }
            ServerFrame::Source(source) => {
                out.put_text(&source.topic);
                out.put_u32_le(source.partition.0);
            }
            ServerFrame::Gap(gap) => {
                out.put_u32_le(gap.partition.0);
                out.put_u64_le(gap.from.0);
                out.put_u64_le(gap.to.0);
            }
            ServerFrame::Failed { request, failure } => {
                out.put_u64_le(*request);
                failure.write(out);
            }
        });
    }

    /// A run's events are validated, in place. A block is verified by whoever opens it.
    pub fn decode(kind: u8, body: Bytes) -> Result<ServerFrame, WireError> {
        let mut fields = Fields(body);
        let frame = match kind {
            WELCOME => ServerFrame::Welcome(Welcome::read(&mut fields)?),
            ROUTE => ServerFrame::Route { request: fields.u64()?, route: Route::read(&mut fields)? },
            PUBLISHED => ServerFrame::Published { request: fields.u64()?, placement: Placement::read(&mut fields)? },
            ATTACHED => ServerFrame::Attached { shared: fields.flag()? },
            RUN => {
                let range = DeliveryRange::read(&mut fields)?;
                let events = Events::validate(fields.rest(), range.count, &Limits::FORMAT);
                ServerFrame::Run { range, events: events.map_err(|error| malformed(error.to_string()))? }
            }
            BLOCK => ServerFrame::Block { range: DeliveryRange::read(&mut fields)?, block: fields.rest() },
            SETTLED => ServerFrame::Settled {
                request: fields.u64()?,
                statuses: fields.list(Status::read)?,
                may_gather: !fields.0.is_empty() && fields.flag()?,
            },
            SOURCE => {
                ServerFrame::Source(TopicPartition { topic: fields.text()?, partition: PartitionId(fields.u32()?) })
            }
            GAP => ServerFrame::Gap(Gap {
                partition: PartitionId(fields.u32()?),
                from: Offset(fields.u64()?),
                to: Offset(fields.u64()?),
            }),
            FAILED => ServerFrame::Failed { request: fields.u64()?, failure: Failure::read(&mut fields)? },
            _ => return Err(WireError::Kind(kind)),
        };
        fields.end()?;
        Ok(frame)
    }
}
