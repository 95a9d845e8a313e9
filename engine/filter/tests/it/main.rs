mod allocation;
mod conformance;
mod dialects;
mod errors;
mod limits;
mod never;
mod properties;
mod sql;

use serde_json::{Value, json};
use weirline_filter::{Filter, FilterError, FilterLimits};
use weirline_record::{Event, Limits};

/// A valid event with these attributes added or replaced.
fn event(attributes: Value) -> Event {
    let mut event = json!({"specversion": "1.0", "id": "a-1", "source": "/shop", "type": "shop.order.placed"});
    event.as_object_mut().unwrap().extend(attributes.as_object().unwrap().clone());
    weirline_record::json::parse_event(event.to_string().as_bytes(), &Limits::default()).unwrap()
}

fn compile(filters: &Value) -> Result<Filter, FilterError> {
    Filter::compile(&filters.to_string(), &FilterLimits::default())
}

fn sql_matches(expression: &str, event: &Event) -> bool {
    compile(&json!([{"sql": expression}])).unwrap().matches(event.view())
}
