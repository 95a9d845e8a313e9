//! The cluster and its members.

use weirline_record::NodeId;

use super::Outcome;
use crate::answer;
use crate::call::Call;

pub(crate) async fn show(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.broker().cluster().status(call.context()).await?))
}

pub(crate) async fn health(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.broker().cluster().health(call.context()).await?))
}

pub(crate) async fn drain(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.broker().cluster().drain(call.context(), NodeId(call.path_number("node")?)).await?))
}

pub(crate) async fn resume(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.broker().cluster().resume(call.context(), NodeId(call.path_number("node")?)).await?))
}

pub(crate) async fn remove(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.broker().cluster().remove(call.context(), NodeId(call.path_number("node")?)).await?))
}
