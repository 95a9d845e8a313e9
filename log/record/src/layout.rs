//! Where the parts of an event of version 1 lie: a fixed header, a table of lengths, all attribute text, then the data.
//!
//! The text is contiguous so that one vectorised pass checks all of it. Nothing here panics on arbitrary bytes.

use crate::shape::take_counted;

pub(crate) const HEADER_BYTES: usize = 20;
pub(crate) const TABLE_ENTRY_BYTES: usize = 4;
pub(crate) const VERSION: u8 = 1;

/// `specversion`, `id`, `source` and `type`, which are not in the table.
pub(crate) const REQUIRED_ATTRIBUTES: usize = 4;
pub(crate) const SPEC_VERSION: &str = "1.0";

pub(crate) const DATA_ABSENT: u8 = 0;
pub(crate) const DATA_BYTES: u8 = 1;
pub(crate) const DATA_JSON: u8 = 2;
pub(crate) const DATA_BINARY: u8 = 3;

pub(crate) const STRING: u8 = 0;
pub(crate) const INTEGER: u8 = 1;
pub(crate) const BOOLEAN: u8 = 2;
/// Added to a type in a shape's table: the value is in each event's row.
pub(crate) const OWN: u8 = 0x80;

/// The fixed start of an event.
#[derive(Clone, Copy, Default)]
pub(crate) struct Header {
    pub length: u32,
    pub version: u8,
    pub data_kind: u8,
    pub optional_count: u16,
    pub data_start: u32,
    pub id_length: u16,
    pub source_length: u16,
    pub type_length: u16,
    pub reserved: u16,
}

impl Header {
    #[inline]
    pub fn read(bytes: &[u8]) -> Option<Header> {
        let b = bytes.first_chunk::<HEADER_BYTES>()?;
        Some(Header {
            length: u32::from_le_bytes([b[0], b[1], b[2], b[3]]),
            version: b[4],
            data_kind: b[5],
            optional_count: u16::from_le_bytes([b[6], b[7]]),
            data_start: u32::from_le_bytes([b[8], b[9], b[10], b[11]]),
            id_length: u16::from_le_bytes([b[12], b[13]]),
            source_length: u16::from_le_bytes([b[14], b[15]]),
            type_length: u16::from_le_bytes([b[16], b[17]]),
            reserved: u16::from_le_bytes([b[18], b[19]]),
        })
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.length.to_le_bytes());
        out.extend_from_slice(&[self.version, self.data_kind]);
        out.extend_from_slice(&self.optional_count.to_le_bytes());
        out.extend_from_slice(&self.data_start.to_le_bytes());
        for field in [self.id_length, self.source_length, self.type_length, self.reserved] {
            out.extend_from_slice(&field.to_le_bytes());
        }
    }

    #[inline]
    pub fn text_start(&self) -> usize {
        HEADER_BYTES + usize::from(self.optional_count) * TABLE_ENTRY_BYTES
    }
}

/// An event cut into its parts.
#[derive(Clone, Copy, Default)]
pub(crate) struct Parts<'a> {
    pub id: &'a [u8],
    pub source: &'a [u8],
    pub event_type: &'a [u8],
    pub optional: Fields<'a>,
    pub data_kind: u8,
    pub data_bytes: usize,
}

impl<'a> Parts<'a> {
    /// `None` if a length points outside the event.
    #[inline(always)]
    pub fn of(event: &'a [u8]) -> Option<Parts<'a>> {
        let header = Header::read(event)?;
        let (attributes, data) = event.split_at_checked(header.data_start as usize)?;
        let (front, text) = attributes.split_at_checked(header.text_start())?;
        let (id, rest) = text.split_at_checked(header.id_length.into())?;
        let (source, rest) = rest.split_at_checked(header.source_length.into())?;
        let (event_type, rest) = rest.split_at_checked(header.type_length.into())?;
        let optional = Fields { table: front.get(HEADER_BYTES..)?, text: rest, own: &[] };
        Some(Parts { id, source, event_type, optional, data_kind: header.data_kind, data_bytes: data.len() })
    }
}

/// One attribute, unchecked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Field<'a> {
    pub name: &'a [u8],
    pub kind: u8,
    pub value: &'a [u8],
}

/// The optional attributes that are still to be read.
#[derive(Clone, Copy, Default)]
pub(crate) struct Fields<'a> {
    pub table: &'a [u8],
    pub text: &'a [u8],
    /// The rest of a row. An event of version 1 has none.
    pub own: &'a [u8],
}

impl Fields<'_> {
    /// Whether the table and the text ran out together.
    #[inline]
    pub fn is_spent(&self) -> bool {
        self.table.is_empty() && self.text.is_empty()
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = Field<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Field<'a>> {
        let (&[name_length, kind, low, high], table) = self.table.split_first_chunk::<TABLE_ENTRY_BYTES>()?;
        let (name, text) = self.text.split_at_checked(name_length.into())?;
        let (value, text) = text.split_at_checked(u16::from_le_bytes([low, high]).into())?;
        let value = if kind & OWN == 0 { value } else { take_counted(&mut self.own)? };
        (self.table, self.text) = (table, text);
        Some(Field { name, kind: kind & !OWN, value })
    }
}

/// The length of the event that `run` starts with, if all of it is there.
#[inline]
pub(crate) fn first_event_length(run: &[u8]) -> Option<usize> {
    let length = u32::from_le_bytes(*run.first_chunk()?) as usize;
    (HEADER_BYTES..=run.len()).contains(&length).then_some(length)
}
