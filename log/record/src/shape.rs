//! A block's attributes: a *shape* for each stretch of events, with what they share, and a *row* for each event.
//!
//! A [`Cursor`] walks them, and also events of version 1. Nothing here panics on arbitrary bytes.

use std::ops::Range;

use crate::Attributes;
use crate::layout::{self, Fields, Header, OWN, TABLE_ENTRY_BYTES};

/// The number of events, the number of optional attributes, and the flags.
pub(crate) const HEAD_BYTES: usize = 5;
/// In a block's flags and in a shape's: the events are Kafka records.
pub(crate) const KAFKA: u8 = 1;
/// `source` and `type`, which open the table and have no names there.
pub(crate) const UNNAMED: usize = 2;

pub(crate) const KEY_NULL: u64 = 0;
pub(crate) const KEY_IS_PARTITION_KEY: u64 = 1;
/// Added to the length of a key that follows.
pub(crate) const KEY_FOLLOWS: u64 = 2;

/// A shape cut into its parts.
#[derive(Clone, Copy)]
pub(crate) struct Shape<'a> {
    pub events: u16,
    pub flags: u8,
    /// What the timestamps of Kafka records count from.
    pub base_ms: i64,
    pub table: &'a [u8],
    /// It may run on past the shape's end.
    pub text: &'a [u8],
}

impl<'a> Shape<'a> {
    #[inline(always)]
    pub fn of(bytes: &'a [u8]) -> Option<Shape<'a>> {
        let (&[e0, e1, o0, o1, flags], mut rest) = bytes.split_first_chunk::<HEAD_BYTES>()?;
        let mut base_ms = 0;
        if flags & KAFKA != 0 {
            let (base, after) = rest.split_first_chunk()?;
            (base_ms, rest) = (i64::from_le_bytes(*base), after);
        }
        let entries = usize::from(u16::from_le_bytes([o0, o1])) + UNNAMED;
        let (table, text) = rest.split_at_checked(entries * TABLE_ENTRY_BYTES)?;
        Some(Shape { events: u16::from_le_bytes([e0, e1]), flags, base_ms, table, text })
    }

    /// With the values of one event, which `own` starts with.
    #[inline(always)]
    pub fn fields(self, own: &'a [u8]) -> Fields<'a> {
        Fields { table: self.table, text: self.text, own }
    }

    #[inline(always)]
    pub fn entries(self) -> Entries<'a> {
        Entries { table: self.table, text: self.text }
    }
}

/// One attribute of a shape.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    pub name: &'a [u8],
    pub kind: u8,
    /// Each event has its own value, and `shared` is empty.
    pub is_own: bool,
    pub shared: &'a [u8],
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Entries<'a> {
    table: &'a [u8],
    text: &'a [u8],
}

impl<'a> Iterator for Entries<'a> {
    type Item = Entry<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Entry<'a>> {
        let (&[name_length, kind, low, high], table) = self.table.split_first_chunk::<TABLE_ENTRY_BYTES>()?;
        let (name, text) = self.text.split_at_checked(name_length.into())?;
        let (shared, text) = text.split_at_checked(u16::from_le_bytes([low, high]).into())?;
        *self = Entries { table, text };
        Some(Entry { name, kind: kind & !OWN, is_own: kind & OWN != 0, shared })
    }
}

/// A name's bit among a shape's. The attributes that the broker looks for have other bits than the common ones.
#[inline(always)]
pub(crate) fn name_bit(name: &[u8]) -> u32 {
    1 << ((usize::from(name.first().copied().unwrap_or(0)) + 3 * name.len()) % 32)
}

/// What a walk keeps of the shape that it is in.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Outline {
    pub start: u32,
    pub end: u32,
    pub events: u32,
    pub names: u32,
    /// The attributes of which each event has its own value, `id` apart.
    pub own: u32,
    /// The part of an event's size that the shape accounts for.
    size: u32,
    pub is_kafka: bool,
}

impl Outline {
    pub fn at(block: &[u8], start: u32) -> Option<Outline> {
        let shape = Shape::of(block.get(start as usize..)?)?;
        let (mut entries, mut names, mut own) = (shape.entries(), 0, 0);
        for (index, entry) in entries.by_ref().enumerate() {
            let is_bare = entry.name.is_empty() && entry.kind == layout::STRING;
            if (index < UNNAMED && !is_bare) || (entry.is_own && !entry.shared.is_empty()) {
                return None;
            }
            names |= name_bit(entry.name);
            own += u32::from(entry.is_own);
        }
        if !entries.table.is_empty() || shape.events == 0 || shape.flags & !KAFKA != 0 {
            return None;
        }
        let text_bytes = shape.text.len() - entries.text.len();
        let size = layout::HEADER_BYTES + shape.table.len() - UNNAMED * TABLE_ENTRY_BYTES + text_bytes;
        Some(Outline {
            start,
            end: u32::try_from(block.len() - entries.text.len()).ok()?,
            events: shape.events.into(),
            names,
            own,
            size: size.try_into().ok()?,
            is_kafka: shape.flags == KAFKA,
        })
    }
}

/// A place between two events. The default is the start of a run of version 1.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Cursor {
    pub has_shapes: bool,
    pub shape: Outline,
    /// The events of `shape` that are still to come.
    pub left: u32,
    /// Where the next row is, or the next event of version 1.
    pub row_at: usize,
    pub data_at: usize,
}

impl Cursor {
    pub fn of_block(shapes_at: u32, row_at: usize, data_at: usize) -> Cursor {
        Cursor { has_shapes: true, shape: Outline { end: shapes_at, ..Outline::default() }, left: 0, row_at, data_at }
    }

    /// The next event and the place of its data, unless a length points outside `bytes`.
    #[inline(always)]
    pub fn next<'a>(&mut self, bytes: &'a [u8]) -> Option<(Attributes<'a>, Range<usize>)> {
        let rest = bytes.get(self.row_at..)?;
        if !self.has_shapes {
            let (event, start) = (&rest[..layout::first_event_length(rest)?], self.row_at);
            self.row_at += event.len();
            return Some((Attributes::flat(event), start + Header::read(event)?.data_start as usize..self.row_at));
        }
        if self.left == 0 {
            self.shape = Outline::at(bytes, self.shape.end)?;
            self.left = self.shape.events;
        }
        let mut row = rest;
        let data_bytes = u32::try_from(take_varint(&mut row)? >> 2).ok()? as usize;
        let mut size = self.shape.size as usize + data_bytes;
        for _ in 0..=self.shape.own {
            size += take_counted(&mut row)?.len();
        }
        if self.shape.is_kafka {
            let part = KafkaPart::take(&mut row)?;
            size += part.key.len() + part.headers.len();
        }
        let (row, data) = (&rest[..rest.len() - row.len()], self.data_at..self.data_at + data_bytes);
        (self.left, self.row_at, self.data_at) = (self.left - 1, self.row_at + row.len(), data.end);
        let shape = bytes.get(self.shape.start as usize..self.shape.end as usize)?;
        Some((Attributes { shape, row, names: self.shape.names, size: size.try_into().ok()? }, data))
    }
}

/// The end of a Kafka record's row.
pub(crate) struct KafkaPart<'a> {
    pub after_base_ms: i64,
    pub key_code: u64,
    pub key: &'a [u8],
    pub headers: &'a [u8],
}

impl<'a> KafkaPart<'a> {
    #[inline]
    pub fn take(row: &mut &'a [u8]) -> Option<KafkaPart<'a>> {
        let (zigzag, key_code) = (take_varint(row)?, take_varint(row)?);
        let key = row.split_off(..usize::try_from(key_code.saturating_sub(KEY_FOLLOWS)).ok()?)?;
        let after_base_ms = (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64);
        Some(KafkaPart { after_base_ms, key_code, key, headers: take_counted(row)? })
    }

    #[inline]
    pub fn put(&self, out: &mut Vec<u8>) {
        put_varint(out, ((self.after_base_ms << 1) ^ (self.after_base_ms >> 63)) as u64);
        put_varint(out, self.key_code);
        out.extend_from_slice(self.key);
        put_counted(out, self.headers);
    }
}

/// Seven bits a byte, the lowest first.
#[inline(always)]
pub(crate) fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let (mut number, mut shift) = (0, 0);
    loop {
        let byte = *bytes.split_off_first()?;
        number |= u64::from(byte & 0x7f).checked_shl(shift)?;
        if byte < 0x80 {
            return Some(number);
        }
        shift += 7;
    }
}

/// A varint, and that many bytes.
#[inline(always)]
pub(crate) fn take_counted<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = usize::try_from(take_varint(bytes)?).ok()?;
    bytes.split_off(..length)
}

#[inline(always)]
pub(crate) fn put_varint(out: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

#[inline(always)]
pub(crate) fn put_counted(out: &mut Vec<u8>, bytes: &[u8]) {
    put_varint(out, bytes.len() as u64);
    out.extend_from_slice(bytes);
}
