//! The places in a lane that a track delivers from, each with the events read for it, and whose turn it is.

use std::ops::{Index, IndexMut};

use super::window::Window;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Source {
    Suspects,
    #[default]
    Retries,
    /// Events not looked at in this epoch.
    Fresh,
    /// Parked events. They only join their keys' queues, so no payload is kept.
    Parked,
}

impl Source {
    /// The source that it shares turns with.
    pub fn rival(self) -> Source {
        if self == Source::Retries { Source::Fresh } else { Source::Retries }
    }
}

#[derive(Default)]
pub(super) struct Reader {
    pub window: Window,
    pub reading: bool,
    /// Its read is slow, failing, or held at a growth.
    pub is_late: bool,
}

#[derive(Default)]
pub(super) struct Supply {
    readers: [Reader; 4],
    /// Retries or fresh events: who goes first when both wait.
    pub turn: Source,
    /// Retries go round the lane from here, so that those at its start cannot starve the others.
    pub retry_from: u64,
}

impl Supply {
    pub fn bytes(&self) -> usize {
        self.readers.iter().map(|reader| reader.window.held_bytes()).sum()
    }

    /// While one read is late, nothing waits for any.
    pub fn is_late(&self) -> bool {
        self.readers.iter().any(|reader| reader.is_late)
    }

    pub fn drop_windows(&mut self) {
        self.readers.iter_mut().for_each(|reader| reader.window = Window::default());
    }
}

impl Index<Source> for Supply {
    type Output = Reader;

    fn index(&self, source: Source) -> &Reader {
        &self.readers[source as usize]
    }
}

impl IndexMut<Source> for Supply {
    fn index_mut(&mut self, source: Source) -> &mut Reader {
        &mut self.readers[source as usize]
    }
}
