//! The check of `deliverafter`.

use weirline_core::{Code, Problem};
use weirline_record::{Attributes, DELIVER_AFTER};

/// What a publication's way in can do with an event that must wait.
#[derive(Clone, Copy)]
pub(super) enum Timing {
    /// No event has the attribute.
    Absent,
    Schedules,
    /// Its answer has no word for "scheduled". This is its name.
    Refuses(&'static str),
}

impl Timing {
    #[inline]
    pub(super) fn check(self, event: Attributes<'_>, now_ms: impl FnOnce() -> u64) -> Result<(), Problem> {
        if matches!(self, Timing::Absent) || event.text(DELIVER_AFTER).is_none() {
            return Ok(());
        }
        let detail = match (event.deliver_after_ms(), self) {
            (None, _) => format!("attribute {DELIVER_AFTER:?} must be an RFC 3339 time, such as 2030-01-31T12:00:00Z"),
            (Some(due_ms), Timing::Refuses(way)) if due_ms > now_ms() => {
                format!("its {DELIVER_AFTER} is in the future, and {way} cannot schedule an event; use HTTP or an SDK")
            }
            _ => return Ok(()),
        };
        Err(Problem::new(Code::InvalidEvent, detail))
    }
}
