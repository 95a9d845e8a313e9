//! Spans as an OTLP `ExportTraceServiceRequest` in JSON: ids in hex, enums as numbers, 64-bit numbers as strings.

use serde_json::{Value, json};
use weirline_broker::{Occasion, Span, Step};
use weirline_record::NodeId;

const KIND_SERVER: u8 = 2;
const KIND_PRODUCER: u8 = 4;
const STATUS_ERROR: u8 = 2;
/// The trace is sampled, and the parent is known to be in another process.
const FLAGS: u32 = 0x301;

fn text(key: &str, value: impl ToString) -> Value {
    json!({"key": key, "value": {"stringValue": value.to_string()}})
}

fn number(key: &str, value: u64) -> Value {
    json!({"key": key, "value": {"intValue": value.to_string()}})
}

pub(super) fn request(node: NodeId, spans: &[Span]) -> Value {
    let version = env!("CARGO_PKG_VERSION");
    let resource =
        [text("service.name", "weirline"), text("service.version", version), text("service.instance.id", node)];
    json!({"resourceSpans": [{
        "resource": {"attributes": resource},
        "scopeSpans": [{"scope": {"name": "weirline", "version": version}, "spans": spans.iter().map(span).collect::<Value>()}],
    }]})
}

fn span(span: &Span) -> Value {
    let Occasion { step, tenant, topic, partition, end_ms, duration } = &span.occasion;
    let mut attributes = vec![
        text("messaging.system", "weirline"),
        text("messaging.destination.name", topic),
        text("messaging.destination.partition.id", partition),
        text("cloudevents.event_id", &span.id),
        text("cloudevents.event_source", &span.source),
        text("cloudevents.event_type", &span.event_type),
        text("weirline.tenant", tenant),
        number("weirline.offset", span.offset.0),
    ];
    attributes.extend(span.correlation_id.iter().map(|id| text("messaging.message.conversation_id", id)));
    let (operation, kind, failure) = match step {
        Step::Store { failure } => ("store", KIND_SERVER, *failure),
        Step::Deliver { subscription, attempt } => {
            attributes.push(text("messaging.destination.subscription.name", subscription));
            attributes.push(number("weirline.attempt", (*attempt).into()));
            ("deliver", KIND_PRODUCER, None)
        }
    };
    attributes.push(text("messaging.operation.name", operation));
    attributes.extend(failure.map(|code| text("error.type", code)));
    let (trace_id, parent_id) = (hex::encode(span.parent.trace_id), hex::encode(span.parent.span_id));
    let (state, end_ns) = (span.tracestate.as_deref().unwrap_or_default(), u128::from(*end_ms) * 1_000_000);
    json!({
        "traceId": trace_id,
        "spanId": format!("{:016x}", fastrand::u64(1..)),
        "parentSpanId": parent_id,
        "traceState": state,
        "flags": FLAGS,
        "name": format!("{operation} {topic}"),
        "kind": kind,
        "startTimeUnixNano": end_ns.saturating_sub(duration.as_nanos()).to_string(),
        "endTimeUnixNano": end_ns.to_string(),
        "attributes": attributes,
        "links": [{"traceId": trace_id, "spanId": parent_id, "traceState": state, "flags": FLAGS}],
        "status": failure.map_or(json!({}), |code| json!({"code": STATUS_ERROR, "message": code})),
    })
}

/// How many spans a collector's successful answer says that it refused.
pub(super) fn rejected(answer: &str) -> u64 {
    let answer: Value = serde_json::from_str(answer).unwrap_or_default();
    let count = &answer["partialSuccess"]["rejectedSpans"];
    count.as_u64().or_else(|| count.as_str()?.parse().ok()).unwrap_or(0)
}
