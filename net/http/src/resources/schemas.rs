//! A topic's JSON Schemas.

use weirline_broker::SchemaOptions;

use super::Outcome;
use crate::call::Call;
use crate::fault::{Fault, Kind};
use crate::{answer, json};

fn flag(call: &Call, name: &str) -> Result<bool, Fault> {
    let unknown = |_| Fault::new(Kind::InvalidParameter, format!("{name} must be true or false"));
    call.query(name).map_or(Ok(false), |value| value.parse().map_err(unknown))
}

pub(crate) async fn list(call: &mut Call) -> Outcome {
    Ok(answer::list("schemas", &call.broker().schemas().list(call.context(), &call.topic()).await?))
}

pub(crate) async fn put(call: &mut Call) -> Outcome {
    let options = SchemaOptions { force: flag(call, "force")?, dry_run: flag(call, "dry_run")? };
    let body = call.json_text().await?;
    let (topic, event_type, text) = (call.topic(), call.name("event_type"), json::without_mark(&body));
    Ok(answer::stored(call.broker().schemas().put(call.context(), &topic, &event_type, text, options).await?))
}

pub(crate) async fn show(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.broker().schemas().get(call.context(), &call.topic(), &call.name("event_type")).await?))
}

pub(crate) async fn delete(call: &mut Call) -> Outcome {
    call.broker().schemas().delete(call.context(), &call.topic(), &call.name("event_type")).await?;
    Ok(answer::no_content())
}
