//! Notices a change of files by their content, so it depends on no notification and on no time stamp.
//!
//! New content is used once it has been read twice alike, which lets a copy of several files finish. If it cannot be
//! used, the old stays in use.

use crate::NodeError;

/// Some files that change together.
pub(crate) struct Watched<T> {
    in_use: T,
    last_read: Option<Result<T, String>>,
    /// Whether the failure of `last_read` has been reported.
    reported: bool,
}

impl<T: Clone + PartialEq> Watched<T> {
    pub(crate) fn new(in_use: T) -> Watched<T> {
        Watched { in_use, last_read: None, reported: false }
    }

    /// Hands new and steady content to `take`, and says whether it was taken. A failure is given once, but tried
    /// again: a certificate may only not be valid yet.
    pub(crate) fn poll(
        &mut self,
        read: Result<T, NodeError>,
        take: impl FnOnce(&T) -> Result<(), NodeError>,
    ) -> Result<bool, String> {
        let read = read.map_err(|error| error.to_string());
        if self.last_read.replace(read.clone()).as_ref() != Some(&read) {
            self.reported = false;
            return Ok(false);
        }
        let taken = match read {
            Ok(content) if self.in_use == content => return Ok(false),
            Ok(content) => take(&content).map(|()| self.in_use = content).map_err(|error| error.to_string()),
            Err(cause) => Err(cause),
        };
        match taken {
            Err(_) if std::mem::replace(&mut self.reported, true) => Ok(false),
            taken => taken.map(|()| true),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn content_is_taken_once_it_is_steady_and_a_failure_is_reported_once() {
        let mut watched = Watched::new("old");
        let mut poll = |content, usable: bool| {
            watched.poll(Ok(content), |_| if usable { Ok(()) } else { Err(NodeError::Settings("bad".into())) })
        };
        for content in ["old", "old", "half", "new"] {
            assert_eq!(poll(content, true), Ok(false));
        }
        assert_eq!([poll("new", false), poll("new", false)], [Err("bad".into()), Ok(false)]);
        assert_eq!([poll("new", true), poll("new", true)], [Ok(true), Ok(false)]);
    }
}
