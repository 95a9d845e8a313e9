//! The sizes that input may have. A refusal names the field as the setting `limits.<field>`.

use serde::{Deserialize, Serialize};

/// Bounds on events and batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// One event: its attributes and its data, uncompressed.
    pub event_bytes: usize,
    /// One batch, both as it is sent and uncompressed, or the body of one request.
    pub batch_bytes: usize,
    /// Attributes of one event, the four required ones included.
    pub attributes: usize,
    /// The UTF-8 text of one attribute's value.
    pub attribute_value_bytes: usize,
}

impl Limits {
    /// The most that the format can hold; a higher setting acts as this. It is also the right choice for reading
    /// events that a broker has already accepted.
    pub const FORMAT: Limits = Limits {
        event_bytes: u32::MAX as usize,
        batch_bytes: u32::MAX as usize,
        attributes: u16::MAX as usize,
        attribute_value_bytes: u16::MAX as usize,
    };
}

impl Default for Limits {
    fn default() -> Limits {
        Limits { event_bytes: 1 << 20, batch_bytes: 16 << 20, attributes: 128, attribute_value_bytes: 16 << 10 }
    }
}
