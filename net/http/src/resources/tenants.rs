//! Tenants and their tokens.

use http::HeaderValue;
use http::header::CACHE_CONTROL;

use super::Outcome;
use crate::answer;
use crate::call::Call;

pub(crate) async fn whoami(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.context().view()))
}

pub(crate) async fn list(call: &mut Call) -> Outcome {
    Ok(answer::list("tenants", &call.broker().access().tenants().list(call.context()).await?))
}

pub(crate) async fn put(call: &mut Call) -> Outcome {
    let request = call.json().await?;
    Ok(answer::stored(call.broker().access().tenants().put(call.context(), &call.name("tenant"), request).await?))
}

pub(crate) async fn show(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.broker().access().tenants().get(call.context(), &call.name("tenant")).await?))
}

pub(crate) async fn delete(call: &mut Call) -> Outcome {
    call.broker().access().tenants().delete(call.context(), &call.name("tenant")).await?;
    Ok(answer::no_content())
}

pub(crate) async fn create_token(call: &mut Call) -> Outcome {
    let request = call.json().await?;
    let mut answer =
        answer::json(&call.broker().access().tokens().issue(call.context(), &call.name("tenant"), request).await?);
    answer.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    Ok(answer)
}

pub(crate) async fn list_tokens(call: &mut Call) -> Outcome {
    Ok(answer::list("tokens", &call.broker().access().tokens().list(call.context(), &call.name("tenant")).await?))
}

pub(crate) async fn show_token(call: &mut Call) -> Outcome {
    Ok(answer::json(
        &call.broker().access().tokens().get(call.context(), &call.name("tenant"), &call.name("token")).await?,
    ))
}

pub(crate) async fn revoke_token(call: &mut Call) -> Outcome {
    call.broker().access().tokens().revoke(call.context(), &call.name("tenant"), &call.name("token")).await?;
    Ok(answer::no_content())
}
