//! What the relay needs of the broker.

use weirline_record::Event;

use crate::Trouble;

/// One topic, as one caller sees it.
pub trait Broker {
    /// The caller's, if it has a credential. Its events may then name no other.
    fn tenant(&self) -> Option<&str>;

    /// Stores the events of each partition together or not at all, so that no failure can store a key's later row
    /// without its earlier one.
    fn publish(&mut self, events: &[&Event]) -> Result<Vec<Stored>, Refusal>;
}

/// An event of the request that is durable.
pub struct Stored {
    pub index: usize,
    pub duplicate: bool,
}

pub enum Refusal {
    /// This event can never be stored, and none was.
    Event {
        index: usize,
        cause: String,
    },
    /// The events are too many for one request, and none was stored.
    TooLarge,
    Failed {
        stored: Vec<Stored>,
        trouble: Trouble,
    },
}
