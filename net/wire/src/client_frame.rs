//! The frames that a client sends.

use bytes::{BufMut, Bytes};
use weirline_record::{PartitionId, TopicId};

use crate::fields::{Fields, PutFields, malformed};
use crate::{Attach, DeliveryRange, Outbox, Settlement, WireError};

/// A `request` is the client's own number, not 0, which the answer repeats.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClientFrame {
    /// Opens the connection's first stream, which then carries lookups and publishes.
    Hello {
        token: Option<String>,
        /// The tenant that the admin token acts in. Without one, the frame ends after the token.
        tenant: Option<String>,
    },
    /// `consuming` chooses the grant that is checked: to consume, or else to publish.
    Lookup {
        request: u64,
        topic: String,
        consuming: bool,
    },
    /// `batch` is unchecked: the engine validates it.
    Publish {
        request: u64,
        topic: TopicId,
        partition: PartitionId,
        batch: Bytes,
        /// The client can read that an event is scheduled. The frame is then of the kind `SCHEDULE`.
        may_schedule: bool,
    },
    /// Opens any later stream, which then carries credit and settlements.
    Attach(Attach),
    /// The consumer is closing, and the application has seen none of the deliveries that it leaves unsettled.
    Leave,
    /// Allows so many more events, and bytes of events.
    Credit {
        events: u32,
        bytes: u32,
    },
    Settle {
        request: u64,
        settlement: Settlement,
        ranges: Vec<DeliveryRange>,
    },
}

impl ClientFrame {
    pub const HELLO: u8 = 1;
    pub const LOOKUP: u8 = 2;
    pub const PUBLISH: u8 = 3;
    pub const ATTACH: u8 = 4;
    pub const CREDIT: u8 = 5;
    pub const SETTLE: u8 = 6;
    pub const LEAVE: u8 = 7;
    pub const SCHEDULE: u8 = 8;

    /// The bytes of a publish's body that come before its batch.
    pub const PUBLISH_FIELDS_BYTES: usize = 20;

    pub fn encode(&self, outbox: &mut Outbox) {
        let none = &Bytes::new();
        match self {
            ClientFrame::Hello { token, tenant } => outbox.frame(Self::HELLO, none, |out| {
                out.put_text(token.as_deref().unwrap_or_default());
                tenant.iter().for_each(|tenant| out.put_text(tenant));
            }),
            ClientFrame::Lookup { request, topic, consuming } => outbox.frame(Self::LOOKUP, none, |out| {
                out.put_u64_le(*request);
                out.put_text(topic);
                out.put_u8((*consuming).into());
            }),
            ClientFrame::Publish { request, topic, partition, batch, may_schedule } => {
                outbox.frame(if *may_schedule { Self::SCHEDULE } else { Self::PUBLISH }, batch, |out| {
                    out.put_u64_le(*request);
                    out.put_u64_le(topic.0);
                    out.put_u32_le(partition.0);
                })
            }
            ClientFrame::Attach(attach) => outbox.frame(Self::ATTACH, none, |out| attach.write(out)),
            ClientFrame::Leave => outbox.frame(Self::LEAVE, none, |_| {}),
            ClientFrame::Credit { events, bytes } => outbox.frame(Self::CREDIT, none, |out| {
                out.put_u32_le(*events);
                out.put_u32_le(*bytes);
            }),
            ClientFrame::Settle { request, settlement, ranges } => outbox.frame(Self::SETTLE, none, |out| {
                out.put_u64_le(*request);
                settlement.write(out);
                out.put_list(ranges, |out, range| range.write(out));
            }),
        }
    }

    pub fn decode(kind: u8, body: Bytes) -> Result<ClientFrame, WireError> {
        let mut fields = Fields(body);
        let frame = match kind {
            Self::HELLO => ClientFrame::Hello {
                token: fields.optional_text()?,
                tenant: if fields.0.is_empty() { None } else { fields.optional_text()? },
            },
            Self::LOOKUP => {
                ClientFrame::Lookup { request: request(&mut fields)?, topic: fields.text()?, consuming: fields.flag()? }
            }
            Self::PUBLISH | Self::SCHEDULE => ClientFrame::Publish {
                request: request(&mut fields)?,
                topic: TopicId(fields.u64()?),
                partition: PartitionId(fields.u32()?),
                batch: fields.rest(),
                may_schedule: kind == Self::SCHEDULE,
            },
            Self::ATTACH => ClientFrame::Attach(Attach::read(&mut fields)?),
            Self::LEAVE => ClientFrame::Leave,
            Self::CREDIT => ClientFrame::Credit { events: fields.u32()?, bytes: fields.u32()? },
            Self::SETTLE => ClientFrame::Settle {
                request: request(&mut fields)?,
                settlement: Settlement::read(&mut fields)?,
                ranges: fields.list(DeliveryRange::read)?,
            },
            _ => return Err(WireError::Kind(kind)),
        };
        fields.end()?;
        Ok(frame)
    }
}

fn request(fields: &mut Fields) -> Result<u64, WireError> {
    Some(fields.u64()?).filter(|&request| request != 0).ok_or_else(|| malformed("request number 0 is the server's"))
}
