//! What the fuzz targets share.

use weirline_record::{Event, EventBuilder, EventRef, Limits, http, json};

/// Small, so that short inputs reach each limit.
pub const LIMITS: Limits = Limits { event_bytes: 2048, batch_bytes: 4000, attributes: 16, attribute_value_bytes: 256 };

/// An event that any parser accepted must come through every other codec with its attributes unchanged.
pub fn check_event(event: EventRef<'_>) {
    let rebuilt = EventBuilder::from(event).build(&LIMITS).expect("a valid event can be built again");
    assert_eq!(rebuilt.bytes()[..], event.encoded()[..]);

    let mut line = Vec::new();
    json::write_event(event, &mut line);
    assert!(!line.contains(&b'\n') && !line.contains(&b'\r'));
    let parsed = json::parse_event(&line, &Limits::FORMAT).expect("what is written can be parsed");
    assert!(parsed.view().attributes().eq(event.attributes()));

    let (headers, _) = http::encode_binary(event);
    assert!(headers.iter().all(|(_, value)| !value.contains(char::is_control)));
}

/// An event with an attribute of each type, for filters to run on.
pub fn sample_event() -> Event {
    let builder = EventBuilder::new("1", "/shop", "sold").attribute("subject", "é%_").attribute("n", i32::MIN);
    builder.attribute("b", true).build(&LIMITS).expect("the sample is valid")
}
