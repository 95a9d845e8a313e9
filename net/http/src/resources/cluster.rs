//! The cluster and its members.

use weirline_record::NodeId;

use super::Outcome;
use crate::answer;
use crate::call::Call;

pub(crate) async fn show(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.engine().cluster(call.context()).await?))
}

pub(crate) async fn health(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.engine().cluster_health(call.context()).await?))
}

pub(crate) async fn drain(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.engine().drain_node(call.context(), NodeId(call.path_number("node")?)).await?))
}

pub(crate) async fn resume(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.engine().resume_node(call.context(), NodeId(call.path_number("node")?)).await?))
}

pub(crate) async fn remove(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.engine().remove_node(call.context(), NodeId(call.path_number("node")?)).await?))
}
