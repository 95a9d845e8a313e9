//! Generators for every frame, and a stream that arrives in given pieces.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use weirline_record::*;
use weirline_wire::*;

fn text() -> impl Strategy<Value = String> {
    vec(any::<char>(), 1..12).prop_map(String::from_iter)
}

fn range() -> impl Strategy<Value = DeliveryRange> {
    (any::<[u64; 4]>(), any::<[u32; 2]>(), ..1u64 << 63, 1u32..).prop_map(|(wide, narrow, offset, count)| {
        let cursor = Cursor {
            subscription: SubscriptionId(wide[0]),
            subscriber: SubscriberId(wide[1]),
            epoch: Epoch(wide[2]),
            partition: PartitionId(narrow[0]),
        };
        DeliveryRange { cursor, replay: wide[3], attempt: narrow[1], offset: Offset(offset), count }
    })
}

pub fn client_frame() -> impl Strategy<Value = ClientFrame> {
    let nack = (any::<Option<u64>>(), option::of(text()));
    let settlement = prop_oneof![
        Just(Settlement::Ack),
        Just(Settlement::Extend),
        any::<Option<u64>>().prop_map(|delay_ms| Settlement::Release { delay_ms }),
        nack.prop_map(|(delay_ms, reason)| Settlement::Nack { delay_ms, reason }),
    ];
    prop_oneof![
        (option::of(text()), option::of(text())).prop_map(|(token, tenant)| ClientFrame::Hello { token, tenant }),
        (1u64.., text(), any::<bool>()).prop_map(|(request, topic, consuming)| ClientFrame::Lookup {
            request,
            topic,
            consuming
        }),
        (1u64.., any::<(u64, u32, u8)>(), 0..5000usize).prop_map(|(request, (topic, partition, byte), length)| {
            let batch = Bytes::from_iter((0..length).map(|index| index as u8 ^ byte));
            ClientFrame::Publish {
                request,
                topic: TopicId(topic),
                partition: PartitionId(partition),
                batch,
                may_schedule: byte & 1 == 1,
            }
        }),
        (
            text(),
            text(),
            option::of(text()),
            prop_oneof![Just(Reach::OneNode), Just(Reach::EveryNode), Just(Reach::EveryCore)],
            option::of(any::<(u8, u32)>()),
        )
            .prop_map(|(topic, subscription, subscriber, reach, reads)| {
                let reads = reads.map(|(batch_version, least_credit)| Reads { batch_version, least_credit });
                ClientFrame::Attach(Attach { topic, subscription, subscriber, reach, reads: reads.unwrap_or_default() })
            }),
        Just(ClientFrame::Leave),
        any::<(u32, u32)>().prop_map(|(events, bytes)| ClientFrame::Credit { events, bytes }),
        (1u64.., settlement, vec(range(), 0..4)).prop_map(|(request, settlement, ranges)| ClientFrame::Settle {
            request,
            settlement,
            ranges
        }),
    ]
}

pub fn events(data_sizes: &[usize]) -> Events {
    let mut batch = BatchBuilder::new();
    for &size in data_sizes {
        let data = vec![7; size];
        batch.push(EventBuilder::new("1", "/s", "t").data(Data::Bytes(&data)).build(&Limits::FORMAT).unwrap().view());
    }
    batch.finish(ProducerId(0), 0).to_version_1().unwrap().blocks().next().unwrap().open().unwrap()
}

pub fn server_frame() -> impl Strategy<Value = ServerFrame> {
    let target = (any::<u32>(), text()).prop_map(|(node, address)| Target { node: NodeId(node), address });
    let failure = (any::<(u16, bool, u32)>(), text(), option::of(1u32..)).prop_map(
        |((code, outcome_unknown, retry_after_ms), detail, node)| Failure {
            code: Code::from_number(code % 400),
            detail,
            outcome_unknown,
            retry_after_ms,
            redirect: node.map(NodeId),
        },
    );
    let status = prop_oneof![Just(Status::Ok), Just(Status::Stale), Just(Status::Unknown)];
    prop_oneof![
        any::<[u32; 6]>().prop_map(|sizes| {
            let [event_bytes, batch_bytes, attributes, attribute_value_bytes, batches, bytes] =
                sizes.map(|size| size as usize);
            let limits = Limits { event_bytes, batch_bytes, attributes, attribute_value_bytes };
            ServerFrame::Welcome(Welcome { limits, window: Window { batches, bytes } })
        }),
        (any::<(u64, u64, bool)>(), vec(option::of(target), 1..5)).prop_map(
            |((request, topic, by_identity), leaders)| {
                let key_hash = weirline_record::KeyHasher::ALL[topic as usize % 3];
                ServerFrame::Route { request, route: Route { topic: TopicId(topic), by_identity, key_hash, leaders } }
            }
        ),
        (any::<(u64, u64)>(), vec(any::<(u64, bool)>(), 0..4)).prop_map(|((request, offset), positions)| {
            let scheduled =
                positions.iter().zip(0..).filter(|((offset, _), _)| offset & 1 == 1).map(|(_, at)| at).collect();
            let positions = positions.into_iter().map(|(offset, duplicate)| (Offset(offset), duplicate)).collect();
            let elsewhere = (0..offset as u32 % 3).map(|index| (index, PartitionId(request as u32))).collect();
            let grown = (request % 2 == 1).then_some(Grown { partitions: offset as u32, elsewhere });
            ServerFrame::Published {
                request,
                placement: Placement { offset: Offset(offset), positions, scheduled, grown },
            }
        }),
        any::<bool>().prop_map(|shared| ServerFrame::Attached { shared }),
        (range(), vec(0..2000usize, 1..4)).prop_map(|(range, sizes)| {
            ServerFrame::Run { range: DeliveryRange { count: sizes.len() as u32, ..range }, events: events(&sizes) }
        }),
        (range(), vec(any::<u8>(), 0..3000))
            .prop_map(|(range, block)| ServerFrame::Block { range, block: block.into() }),
        (any::<u64>(), vec(status, 0..4), any::<bool>())
            .prop_map(|(request, statuses, may_gather)| ServerFrame::Settled { request, statuses, may_gather }),
        ("[a-z.]{0,20}", any::<u32>()).prop_map(|(topic, partition)| ServerFrame::Source(TopicPartition {
            topic,
            partition: PartitionId(partition)
        })),
        any::<(u32, u64, u64)>().prop_map(|(partition, from, to)| {
            ServerFrame::Gap(Gap { partition: PartitionId(partition), from: Offset(from), to: Offset(to) })
        }),
        (any::<u64>(), failure).prop_map(|(request, failure)| ServerFrame::Failed { request, failure }),
    ]
}

pub fn encoded(encode: impl FnOnce(&mut Outbox)) -> Bytes {
    let mut outbox = Outbox::default();
    encode(&mut outbox);
    let stated = outbox.len();
    let bytes = outbox.take().concat();
    assert_eq!((bytes.len(), outbox.len()), (stated, 0));
    bytes.into()
}

/// Gives two pieces at a time, and is not ready before each pair.
pub struct Pieces {
    pieces: VecDeque<Bytes>,
    ready: bool,
}

impl Pieces {
    pub fn new(bytes: Bytes, piece_bytes: usize) -> Pieces {
        Pieces { pieces: bytes.chunks(piece_bytes).map(|piece| bytes.slice_ref(piece)).collect(), ready: false }
    }
}

impl Source for Pieces {
    type Error = Infallible;

    async fn read(&mut self, chunks: &mut [Bytes]) -> Result<Option<usize>, Infallible> {
        self.ready = !self.ready;
        if !self.ready {
            std::future::pending::<()>().await;
        }
        let count = self.pieces.len().min(2);
        chunks.iter_mut().zip(self.pieces.drain(..count)).for_each(|(place, piece)| *place = piece);
        Ok((count > 0).then_some(count))
    }
}

/// Every frame's kind and body. Each call that is not ready is cancelled and made again.
pub fn read_all(source: Pieces) -> Result<Vec<(u8, Bytes)>, ReadError<Infallible>> {
    let (mut reader, mut frames) = (FrameReader::new(source), Vec::new());
    loop {
        let next = async {
            let Some(header) = reader.header().await? else { return Ok(None) };
            Ok::<_, ReadError<_>>(Some((header.kind, reader.body(header.within(1 << 20, "test")?).await?)))
        };
        match pin!(next).poll(&mut Context::from_waker(Waker::noop()))? {
            Poll::Ready(Some(frame)) => frames.push(frame),
            Poll::Ready(None) => return Ok(frames),
            Poll::Pending => {}
        }
    }
}
