//! `--deliver-after`: gives each event its `deliverafter`.

use weirline_record::time::{format_rfc3339, parse_rfc3339_ms};
use weirline_record::{DELIVER_AFTER, Event, EventBuilder, EventError, Limits};

use crate::values;

#[derive(Clone)]
pub enum Delay {
    Until(String),
    /// From when each event is sent, by this machine's clock.
    Milliseconds(u64),
}

impl Delay {
    pub fn parse(text: &str) -> Result<Delay, &'static str> {
        if parse_rfc3339_ms(text).is_some() {
            return Ok(Delay::Until(text.to_owned()));
        }
        let advice = "give a duration such as 15m, or a time such as 2030-01-31T12:00:00Z";
        values::duration_ms(text).map(Delay::Milliseconds).map_err(|_| advice)
    }

    pub fn apply(&self, event: &Event, limits: &Limits) -> Result<Event, EventError> {
        let time = match self {
            Delay::Until(time) => time.clone(),
            Delay::Milliseconds(ms) => format_rfc3339(values::now_ms().saturating_add(*ms)),
        };
        EventBuilder::from(event.view()).attribute(DELIVER_AFTER, &time).build(limits)
    }
}
