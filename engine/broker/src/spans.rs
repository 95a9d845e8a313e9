//! Which events get an OpenTelemetry span, and what the span says. The event itself is only read.
//!
//! The choice rests on the `traceparent` alone, so every node makes the same one and a trace is whole or absent.

use std::cell::OnceCell;
use std::time::Duration;

use weirline_record::{Attributes, Offset, PartitionId};

/// An attribute is cut to this many characters, so that a queue of spans has a known size.
const ATTRIBUTE_CHARACTERS: usize = 256;
/// W3C Trace Context lets a longer `tracestate` be dropped.
const TRACESTATE_BYTES: usize = 512;

/// The ids in a `traceparent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TraceParent {
    pub trace_id: [u8; 16],
    pub span_id: [u8; 8],
}

impl TraceParent {
    /// The ids of a valid `traceparent` whose sampled flag is set.
    fn sampled(text: &str) -> Option<TraceParent> {
        TraceParent::parse(text).filter(|&(_, sampled)| sampled).map(|(parent, _)| parent)
    }

    /// The ids of a valid `traceparent`, and its sampled flag.
    pub fn parse(text: &str) -> Option<(TraceParent, bool)> {
        let mut fields = text.split('-');
        let ([version], trace_id) = (lower_hex(fields.next()?)?, lower_hex(fields.next()?)?);
        let (span_id, [flags]) = (lower_hex(fields.next()?)?, lower_hex(fields.next()?)?);
        // A later version may add fields.
        let well_formed = version != 0xff && (version > 0 || fields.next().is_none());
        let valid = well_formed && trace_id != [0; 16] && span_id != [0; 8];
        valid.then_some((TraceParent { trace_id, span_id }, flags & 1 == 1))
    }

    /// Where the trace lies from 0 up to 1, by the last seven bytes of its id, which are the random ones.
    fn rank(&self) -> f64 {
        (u128::from_be_bytes(self.trace_id) as u64 & ((1 << 56) - 1)) as f64 / (1u64 << 56) as f64
    }
}

fn lower_hex<const BYTES: usize>(text: &str) -> Option<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    hex::decode_to_slice(text, &mut bytes).ok()?;
    text.bytes().all(|byte| !byte.is_ascii_uppercase()).then_some(bytes)
}

/// What the node did with an event.
#[derive(Clone, Debug)]
pub enum Step {
    /// Appended it and waited for a majority. `failure` is the code of the problem, if that went wrong.
    Store { failure: Option<&'static str> },
    /// Handed it to a consumer.
    Deliver { subscription: String, attempt: u32 },
}

/// What the spans of one batch or one run share.
#[derive(Clone, Debug)]
pub struct Occasion {
    pub step: Step,
    pub tenant: String,
    pub topic: String,
    pub partition: PartitionId,
    /// In milliseconds since 1970.
    pub end_ms: u64,
    pub duration: Duration,
}

#[derive(Clone, Debug)]
pub struct Span {
    pub occasion: Occasion,
    pub parent: TraceParent,
    pub tracestate: Option<String>,
    pub offset: Offset,
    pub id: String,
    pub source: String,
    pub event_type: String,
    pub correlation_id: Option<String>,
}

struct Exporter {
    ratio: f64,
    sink: Box<dyn Fn(Span)>,
}

#[derive(Default)]
pub(crate) struct Spans(OnceCell<Exporter>);

impl Spans {
    pub(crate) fn export(&self, ratio: f64, sink: impl Fn(Span) + 'static) {
        self.0.get_or_init(|| Exporter { ratio, sink: Box::new(sink) });
    }

    pub(crate) fn are_wanted(&self) -> bool {
        self.0.get().is_some()
    }

    /// Makes a span for each sampled one of `events`, which have consecutive offsets from `first`.
    pub(crate) fn emit<'a>(
        &self,
        events: impl Iterator<Item = Attributes<'a>>,
        first: Offset,
        describe: impl Fn() -> Option<Occasion>,
    ) {
        let Some(Exporter { ratio, sink }) = self.0.get() else { return };
        let clip = |text: &str| text.chars().take(ATTRIBUTE_CHARACTERS).collect::<String>();
        for (event, at) in events.zip(0..) {
            if let Some(parent) = event.text("traceparent").and_then(TraceParent::sampled)
                && (*ratio >= 1.0 || parent.rank() < *ratio)
                && let Some(occasion) = describe()
            {
                sink(Span {
                    occasion,
                    parent,
                    tracestate: event.text("tracestate").filter(|it| it.len() <= TRACESTATE_BYTES).map(str::to_owned),
                    offset: first + at,
                    id: clip(event.id()),
                    source: clip(event.source()),
                    event_type: clip(event.event_type()),
                    correlation_id: event.text("correlationid").map(clip),
                });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_valid_and_sampled_traceparent_is_followed() {
        let (trace, span) = ("0123456789abcdef0080000000000000", "00000000000000a1");
        let parent = TraceParent::sampled(&format!("00-{trace}-{span}-01")).unwrap();
        assert_eq!((hex::encode(parent.trace_id), hex::encode(parent.span_id)), (trace.into(), span.into()));
        assert_eq!(parent.rank(), 0.5);
        assert_eq!(TraceParent::sampled(&format!("01-{trace}-{span}-03-more")), Some(parent));
        for text in [
            format!("00-{trace}-{span}-00"),
            format!("00-{trace}-{span}-01-more"),
            format!("ff-{trace}-{span}-01"),
            format!("00-{}-{span}-01", trace.to_uppercase()),
            format!("00-{}-{span}-01", "0".repeat(32)),
            format!("00-{trace}-{}-01", "0".repeat(16)),
            format!("00-{trace}-{span}"),
            format!("00-{trace}0-{span}-01"),
            "é-é-é-é".to_owned(),
        ] {
            assert_eq!(TraceParent::sampled(&text), None, "{text}");
        }
    }
}
