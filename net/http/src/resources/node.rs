//! What a node says about itself: health, readiness, metrics and its API.

use std::sync::LazyLock;

use serde_json::json;
use weirline_broker::{Code, Problem};

use super::Outcome;
use crate::answer;
use crate::call::Call;

pub(crate) const METRICS_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub(crate) async fn health(_: &mut Call) -> Outcome {
    Ok(answer::json(&json!({"status": "ok"})))
}

pub(crate) async fn ready(call: &mut Call) -> Outcome {
    if call.broker().is_ready() && !call.application.shutdown.is_triggered() {
        return Ok(answer::json(&json!({"status": "ready"})));
    }
    Err(Problem::new(Code::Unavailable, "the node is starting, stopping, or out of touch with the metadata leader")
        .into())
}

pub(crate) async fn metrics(call: &mut Call) -> Outcome {
    Ok(answer::whole(METRICS_TYPE, call.broker().metrics().scrape(call.context()).await?))
}

pub(crate) async fn openapi(_: &mut Call) -> Outcome {
    static TEXT: LazyLock<String> = LazyLock::new(|| format!("{:#}\n", crate::openapi::document()));
    Ok(answer::whole(answer::JSON, TEXT.as_str()))
}
