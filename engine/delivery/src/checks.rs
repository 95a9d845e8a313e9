//! Checking the fields of a request.

use serde_json::value::RawValue;
use weirline_control::State;
use weirline_control::delivery::{Config, ConfigChange, NO_FILTERS, Start};
use weirline_core::{Code, Problem};
use weirline_filter::{Filter, FilterLimits};
use weirline_record::time::parse_rfc3339_ms;

use crate::bounds::{BACKOFF_STEPS, LONGEST_WAIT_MS, MOST_ATTEMPTS, SETTLE_RANGES, within};
use crate::sinks::checked_sink;
use crate::{Mode, Settings, Settlement, SinkHeaders, SinkRequest, SubscriptionRequest};

/// A longer reason is cut.
const REASON_BYTES: usize = 1_024;

/// The text to store for a list of filters, once it has compiled and may match an event.
pub(crate) fn checked_filters(settings: &Settings, filters: Option<Box<RawValue>>) -> Result<Option<String>, Problem> {
    let Some(filters) = filters else { return Ok(None) };
    let limits = FilterLimits { bytes: settings.filter_bytes, depth: settings.filter_depth };
    match Filter::compile(filters.get(), &limits).and_then(|filter| filter.check_can_match().map(|()| filter)) {
        Ok(filter) => Ok(Some(if filter.is_empty() { NO_FILTERS } else { filters.get() }.to_owned())),
        Err(error) => Err(Problem::new(Code::InvalidFilter, error.to_string())),
    }
}

pub(crate) fn checked_change(settings: &Settings, request: SubscriptionRequest) -> Result<ConfigChange, Problem> {
    within("ack_timeout_ms", request.ack_timeout_ms, 1, LONGEST_WAIT_MS)?;
    within("max_attempts", request.max_attempts.map(u64::from), 1, MOST_ATTEMPTS)?;
    within("max_in_flight", request.max_in_flight.map(u64::from), 1, u32::MAX.into())?;
    within("subscriber_idle_ms", request.subscriber_idle_ms, 1, u64::MAX)?;
    if let Some(backoff_ms) = &request.backoff_ms {
        within("the length of backoff_ms", Some(backoff_ms.len() as u64), 0, BACKOFF_STEPS as u64)?;
        within("each wait of backoff_ms", backoff_ms.iter().copied().max(), 0, LONGEST_WAIT_MS)?;
    }
    Ok(ConfigChange {
        mode: request.mode,
        start: request.start.map(|start| parse_start("start", &start)).transpose()?,
        filters: checked_filters(settings, request.filters)?,
        ordered: request.ordered,
        ack_timeout_ms: request.ack_timeout_ms,
        max_attempts: request.max_attempts,
        backoff_ms: request.backoff_ms,
        max_in_flight: request.max_in_flight,
        subscriber_idle_ms: request.subscriber_idle_ms,
        sink: request.sink.map(|sink| sink.map(|sink| checked_sink(settings, sink)).transpose()).transpose()?,
    })
}

/// Refuses another cluster's settings if a request for them would be. A sink's address is judged when it is dialled.
pub fn check_config(settings: &Settings, config: &Config) -> Result<(), Problem> {
    let sink = config.sink.as_ref().map(|sink| SinkRequest {
        url: sink.url.clone(),
        secret: Some(sink.secret.clone()),
        headers: Some(Some(SinkHeaders::Values(sink.headers.clone()))),
        ..SinkRequest::default()
    });
    let filters = RawValue::from_string(config.filters.clone());
    let request = SubscriptionRequest {
        filters: Some(filters.map_err(|error| Problem::new(Code::InvalidFilter, error.to_string()))?),
        ack_timeout_ms: Some(config.ack_timeout_ms),
        max_attempts: Some(config.max_attempts),
        backoff_ms: Some(config.backoff_ms.clone()),
        max_in_flight: Some(config.max_in_flight),
        subscriber_idle_ms: Some(config.subscriber_idle_ms),
        sink: Some(sink),
        ..SubscriptionRequest::default()
    };
    checked_change(&Settings { allow_private_targets: true, ..*settings }, request).map(drop)
}

pub(crate) fn checked_settlement(mut settlement: Settlement, ranges: usize) -> Result<Settlement, Problem> {
    if ranges > SETTLE_RANGES {
        return Err(Problem::new(Code::TooLarge, format!("a request can settle at most {SETTLE_RANGES} deliveries")));
    }
    if let Settlement::Nack { delay_ms, .. } | Settlement::Release { delay_ms } = settlement {
        within("delay_ms", delay_ms, 0, LONGEST_WAIT_MS)?;
    }
    if let Settlement::Nack { reason: Some(reason), .. } = &mut settlement {
        reason.truncate(reason.floor_char_boundary(REASON_BYTES));
    }
    Ok(settlement)
}

pub fn check_topology(state: &State, mode: Mode) -> Result<(), Problem> {
    let needed = mode.topology();
    match state.cluster.as_ref().map(|cluster| cluster.topology) {
        Some(topology) if !topology.includes(needed) => Err(Problem::new(
            Code::TopologyOff,
            format!("the mode {} needs the topology {needed}, and this cluster has only {topology}", mode.name()),
        )),
        _ => Ok(()),
    }
}

pub(crate) fn parse_start(field: &str, text: &str) -> Result<Start, Problem> {
    match text {
        "earliest" => Ok(Start::Earliest),
        "latest" => Ok(Start::Latest),
        time => parse_rfc3339_ms(time).map(Start::Time).ok_or_else(|| {
            Problem::invalid(format!(
                "{field} must be \"earliest\", \"latest\" or an RFC 3339 time, such as 2030-01-31T12:00:00Z"
            ))
        }),
    }
}
