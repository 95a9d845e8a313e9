//! Gathers events into a batch. Data is copied once, and each block is compressed and summed while it is in the cache.
//!
//! An attribute is shared until two neighbours differ in it. From then on each event has its own value.

use crc32fast::Hasher;

use crate::batch::add_block;
use crate::block_header::BlockHeader;
use crate::layout::{self, Field, OWN, Parts};
use crate::shape::{self, KafkaPart, Shape, put_counted, put_varint};
use crate::{Batch, BlockError, Compression, Compressor, EventRef, KafkaFields, ProducerId};

/// A block ends before it would pass either. Larger ones compress better; smaller ones are more often delivered whole.
pub const BLOCK_EVENTS: u32 = 256;
const FULL_BLOCK_BYTES: usize = 128 << 10;
/// Enough for what a lone event has more in a block than by itself.
const SPARE_BYTES: usize = 64;

/// The caller watches [`len`](Self::len) to stay within its limit.
pub struct BatchBuilder {
    bytes: Vec<u8>,
    /// Of the blocks that are closed.
    sum: Hasher,
    count: u32,
    size: usize,
    compressor: Option<Compressor>,
    open: OpenBlock,
    shapes: Vec<u8>,
    /// Where the last of `shapes` starts, and how many events have it.
    shape_at: usize,
    shape_events: u16,
    rows: Vec<u8>,
}

#[derive(Default)]
struct OpenBlock {
    start: usize,
    count: u16,
    size: usize,
    max_timestamp_ms: Option<i64>,
}

/// An event's parts, wherever they come from.
pub(crate) struct Pushed<'a, Optional> {
    pub required: [&'a [u8]; 3],
    pub optional: Optional,
    pub data_kind: u8,
    pub data: &'a [u8],
    /// Without the Kafka fields.
    pub size: usize,
}

impl<'a> Pushed<'a, layout::Fields<'a>> {
    #[inline(always)]
    pub fn of(event: EventRef<'a>) -> Self {
        let Parts { id, source, event_type, optional, data_kind, .. } = event.head.parts();
        Pushed {
            required: [id, source, event_type],
            optional,
            data_kind,
            data: event.data,
            size: event.head.encoded_bytes(),
        }
    }
}

impl BatchBuilder {
    pub fn new() -> BatchBuilder {
        BatchBuilder::with_capacity(0)
    }

    /// With room for events whose sizes add up to `event_bytes`.
    pub fn with_capacity(event_bytes: usize) -> BatchBuilder {
        let mut bytes = Vec::with_capacity(Batch::HEADER_BYTES + event_bytes + SPARE_BYTES);
        bytes.resize(Batch::HEADER_BYTES, 0);
        let (sum, open, shapes, rows) = Default::default();
        let size = Batch::HEADER_BYTES;
        BatchBuilder { bytes, sum, count: 0, size, compressor: None, open, shapes, shape_at: 0, shape_events: 0, rows }
    }

    /// Has each block's data compressed, where that pays.
    pub fn compressed(self, compressor: &Compressor) -> BatchBuilder {
        BatchBuilder { compressor: Some(compressor.clone()), ..self }
    }

    /// `batch` with only the events whose indexes `keeps`. A block that keeps all its events, or none, is not opened.
    pub fn retain(batch: &Batch, keeps: impl Fn(u32) -> bool) -> Result<Batch, BlockError> {
        let (mut builder, mut first) = (BatchBuilder::with_capacity(batch.bytes().len()), 0);
        for block in batch.blocks() {
            let indexes = first..first + block.count();
            first = indexes.end;
            if let Some(whole) = block.whole().filter(|_| indexes.clone().all(&keeps)) {
                builder.bytes.extend_from_slice(whole);
                add_block(&mut builder.sum, whole, u32::from_le_bytes([whole[0], whole[1], whole[2], whole[3]]));
                builder.count += block.count();
            } else if indexes.clone().any(&keeps) {
                builder.compressor = Some(Compressor::new(block.compression()));
                for (event, _) in block.open()?.iter().zip(indexes).filter(|(_, index)| keeps(*index)) {
                    builder.add(Pushed::of(event), event.kafka());
                }
                builder.close_block();
            }
        }
        Ok(builder.finish(batch.producer(), batch.sequence()))
    }

    /// A batch for each stretch of the events whose indexes `keeps`, with its first index. They have no producer. A block
    /// that cannot be opened stays whole if it keeps any.
    pub fn stretches(batch: &Batch, keeps: impl Fn(u32) -> bool) -> Vec<(u32, Batch)> {
        let (mut stretches, mut open, mut first) = (Vec::new(), None::<(u32, BatchBuilder)>, 0);
        let finish = |(first, builder): (u32, BatchBuilder)| (first, builder.finish(ProducerId(0), 0));
        for block in batch.blocks() {
            let indexes = first..first + block.count();
            first = indexes.end;
            if !indexes.clone().any(&keeps) {
                stretches.extend(open.take().map(finish));
            } else if let Ok(events) = block.open() {
                for (event, index) in events.iter().zip(indexes) {
                    if keeps(index) {
                        let (_, builder) =
                            open.get_or_insert_with(|| (index, BatchBuilder::with_capacity(event.size())));
                        builder.add(Pushed::of(event), event.kafka());
                    } else {
                        stretches.extend(open.take().map(finish));
                    }
                }
            } else if let Ok(alone) = BatchBuilder::retain(batch, |index| indexes.contains(&index)) {
                stretches.extend(open.take().map(finish));
                stretches.push((indexes.start, alone.with_sequence(ProducerId(0), 0)));
            }
        }
        stretches.extend(open.map(finish));
        stretches
    }

    /// Adds the event's attributes and data.
    #[inline]
    pub fn push(&mut self, event: EventRef<'_>) {
        self.add(Pushed::of(event), None);
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    /// The [size](Batch::size) that the batch has by now.
    pub fn len(&self) -> usize {
        self.size
    }

    /// Whether no event has been pushed.
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// # Panics
    /// If the batch has reached 4 GiB, which no limit allows.
    pub fn finish(mut self, producer: ProducerId, sequence: u64) -> Batch {
        self.close_block();
        Batch::seal(self.bytes, (Batch::VERSION, self.count), (producer, sequence), &self.sum)
    }

    /// Either all events of a batch have `kafka`, or none has.
    #[inline(always)]
    pub(crate) fn add<'a>(
        &mut self,
        event: Pushed<'a, impl Iterator<Item = Field<'a>> + Clone>,
        kafka: Option<KafkaFields<'_>>,
    ) {
        let Pushed { required: [id, source, event_type], optional, data_kind, data, size } = event;
        let mut part = kafka.map(|fields| fields.part(optional.clone()));
        let size = size + part.as_ref().map_or(0, |part| part.key.len() + part.headers.len());
        if u32::from(self.open.count) == BLOCK_EVENTS || self.open.size + size > FULL_BLOCK_BYTES {
            self.close_block();
        }
        if self.open.count == 0 {
            self.open.start = self.bytes.len();
            self.bytes.resize(self.open.start + BlockHeader::bytes(kafka.is_some()), 0);
        }
        self.bytes.extend_from_slice(data);
        put_varint(&mut self.rows, (data.len() as u64) << 2 | u64::from(data_kind));
        put_counted(&mut self.rows, id);
        let (values_at, timestamp_ms) = (self.rows.len(), kafka.map(|fields| fields.timestamp_ms));
        let base_ms = self.put_values([source, event_type], optional.clone()).unwrap_or_else(|| {
            self.rows.truncate(values_at);
            self.reshape([source, event_type], optional.clone(), timestamp_ms);
            self.put_values([source, event_type], optional).expect("the shape was made for this event")
        });
        if let Some((part, timestamp_ms)) = part.as_mut().zip(timestamp_ms) {
            part.after_base_ms = timestamp_ms.wrapping_sub(base_ms);
            KafkaPart::put(part, &mut self.rows);
            self.open.max_timestamp_ms = self.open.max_timestamp_ms.max(Some(timestamp_ms));
        }
        (self.shape_events, self.open.count, self.count) = (self.shape_events + 1, self.open.count + 1, self.count + 1);
        (self.open.size, self.size) = (self.open.size + size, self.size + size);
    }

    /// Writes an event's own values and gives its shape's base time, unless the last shape does not fit it.
    #[inline(always)]
    fn put_values<'a>(&mut self, unnamed: [&[u8]; 2], optional: impl Iterator<Item = Field<'a>>) -> Option<i64> {
        let shape = Shape::of(&self.shapes[self.shape_at..])?;
        let (mut entries, rows) = (shape.entries(), &mut self.rows);
        let mut put = |entry: shape::Entry<'_>, value: &[u8]| {
            if entry.is_own {
                put_counted(rows, value);
            }
            (entry.is_own || entry.shared == value).then_some(())
        };
        put(entries.next()?, unnamed[0])?;
        put(entries.next()?, unnamed[1])?;
        for field in optional {
            put(entries.next().filter(|entry| entry.kind == field.kind && entry.name == field.name)?, field.value)?;
        }
        entries.next().is_none().then_some(shape.base_ms)
    }

    #[cold]
    fn reshape<'a>(
        &mut self,
        unnamed: [&'a [u8]; 2],
        optional: impl Iterator<Item = Field<'a>> + Clone,
        timestamp_ms: Option<i64>,
    ) {
        self.count_shape();
        // It says what has been seen to vary.
        let last = self.shapes[self.shape_at..].to_vec();
        if self.shape_events == 0 {
            self.shapes.truncate(self.shape_at);
        }
        (self.shape_at, self.shape_events) = (self.shapes.len(), 0);
        let (out, optional_count) = (&mut self.shapes, optional.clone().count());
        let [low, high] = (optional_count as u16).to_le_bytes();
        out.reserve(2 * SPARE_BYTES);
        out.extend_from_slice(&[0, 0, low, high, if timestamp_ms.is_some() { shape::KAFKA } else { 0 }]);
        out.extend(timestamp_ms.into_iter().flat_map(i64::to_le_bytes));
        let table_at = out.len();
        out.resize(table_at + (shape::UNNAMED + optional_count) * layout::TABLE_ENTRY_BYTES, 0);

        let mut earlier = Shape::of(&last).map(Shape::entries).unwrap_or_default().peekable();
        let unnamed = unnamed.map(|value| Field { name: &[], kind: layout::STRING, value });
        for (index, Field { name, kind, value }) in unnamed.into_iter().chain(optional).enumerate() {
            while earlier.next_if(|entry| entry.name < name).is_some() {}
            let varies = earlier.next_if(|entry| entry.name == name).is_some_and(|it| it.is_own || it.shared != value);
            let (kind, shared) = if varies { (kind | OWN, &[][..]) } else { (kind, value) };
            let [low, high] = (shared.len() as u16).to_le_bytes();
            out[table_at + index * layout::TABLE_ENTRY_BYTES..][..4].copy_from_slice(&[
                name.len() as u8,
                kind,
                low,
                high,
            ]);
            out.extend_from_slice(name);
            out.extend_from_slice(shared);
        }
    }

    fn count_shape(&mut self) {
        if let Some(count) = self.shapes[self.shape_at..].first_chunk_mut() {
            *count = self.shape_events.to_le_bytes();
        }
    }

    fn close_block(&mut self) {
        let OpenBlock { start, count, size, max_timestamp_ms } = std::mem::take(&mut self.open);
        if count == 0 {
            return;
        }
        self.count_shape();
        let data_at = start + BlockHeader::bytes(max_timestamp_ms.is_some());
        let plain_bytes = (self.bytes.len() - data_at) as u32;
        let compression = self.compressor.as_ref().map_or(Compression::None, |it| it.shrink(&mut self.bytes, data_at));
        let shapes_at = (self.bytes.len() - start) as u32;
        let rows_at = shapes_at + self.shapes.len() as u32;
        self.bytes.extend_from_slice(&self.shapes);
        self.bytes.append(&mut self.rows);
        let (block, size) = (&mut self.bytes[start..], size as u32);
        let (checksum, length) = (0, block.len() as u32);
        let header = BlockHeader {
            checksum,
            length,
            count,
            compression,
            size,
            plain_bytes,
            shapes_at,
            rows_at,
            max_timestamp_ms,
        };
        let checksum = header.seal(block);
        add_block(&mut self.sum, block, checksum);
        // The next block starts with the last shape.
        self.shapes.drain(..self.shape_at);
        (self.shape_at, self.shape_events) = (0, 0);
    }
}

impl Default for BatchBuilder {
    fn default() -> BatchBuilder {
        BatchBuilder::new()
    }
}
