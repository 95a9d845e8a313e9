//! The fields that frames are made of. Reading never panics, and never allocates more than the frame's own size.

use bytes::{Buf, BufMut, Bytes, BytesMut};

use crate::WireError;

/// The unread rest of a frame's body.
pub(crate) struct Fields(pub Bytes);

pub(crate) fn malformed(cause: impl Into<String>) -> WireError {
    WireError::Malformed(cause.into())
}

fn cut_short<E>(_: E) -> WireError {
    malformed("it ends inside a field")
}

impl Fields {
    pub fn u8(&mut self) -> Result<u8, WireError> {
        self.0.try_get_u8().map_err(cut_short)
    }

    pub fn u16(&mut self) -> Result<u16, WireError> {
        self.0.try_get_u16_le().map_err(cut_short)
    }

    pub fn u32(&mut self) -> Result<u32, WireError> {
        self.0.try_get_u32_le().map_err(cut_short)
    }

    pub fn u64(&mut self) -> Result<u64, WireError> {
        self.0.try_get_u64_le().map_err(cut_short)
    }

    pub fn size(&mut self) -> Result<usize, WireError> {
        Ok(self.u32()? as usize)
    }

    pub fn flag(&mut self) -> Result<bool, WireError> {
        match self.u8()? {
            0 => Ok(false),
            1 => Ok(true),
            other => Err(malformed(format!("a flag is {other}, not 0 or 1"))),
        }
    }

    pub fn text(&mut self) -> Result<String, WireError> {
        let length = usize::from(self.u16()?);
        let bytes = self.0.get(..length).ok_or(()).map_err(cut_short)?;
        let text = str::from_utf8(bytes).map_err(|_| malformed("a text is not UTF-8"))?.to_owned();
        self.0.advance(length);
        Ok(text)
    }

    /// An empty text stands for none.
    pub fn optional_text(&mut self) -> Result<Option<String>, WireError> {
        Ok(Some(self.text()?).filter(|text| !text.is_empty()))
    }

    pub fn list<T>(&mut self, item: impl Fn(&mut Fields) -> Result<T, WireError>) -> Result<Vec<T>, WireError> {
        (0..self.u32()?).map(|_| item(self)).collect()
    }

    pub fn rest(&mut self) -> Bytes {
        std::mem::take(&mut self.0)
    }

    pub fn end(self) -> Result<(), WireError> {
        if self.0.is_empty() { Ok(()) } else { Err(malformed(format!("{} bytes follow its last field", self.0.len()))) }
    }
}

/// Writing, for the fields that `BufMut` does not know.
pub(crate) trait PutFields {
    /// A text that is too long for its length field is cut at a character.
    fn put_text(&mut self, text: &str);
    fn put_size(&mut self, size: usize);
    fn put_list<T>(&mut self, items: &[T], item: impl Fn(&mut BytesMut, &T));
}

impl PutFields for BytesMut {
    fn put_text(&mut self, text: &str) {
        let text = &text[..text.floor_char_boundary(u16::MAX.into())];
        self.put_u16_le(text.len() as u16);
        self.put_slice(text.as_bytes());
    }

    fn put_size(&mut self, size: usize) {
        self.put_u32_le(u32::try_from(size).unwrap_or(u32::MAX));
    }

    fn put_list<T>(&mut self, items: &[T], item: impl Fn(&mut BytesMut, &T)) {
        self.put_size(items.len());
        items.iter().for_each(|each| item(self, each));
    }
}
