//! The cluster and its members.

use weirline_record::NodeId;

use super::Outcome;
use crate::answer;
use crate::call::Call;

pub(crate) async fn show(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.engine().cluster().status(call.context()).await?))
}

pub(crate) async fn health(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.engine().cluster().health(call.context()).await?))
}

pub(crate) async fn drain(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.engine().cluster().drain(call.context(), NodeId(call.path_number("node")?)).await?))
}

pub(crate) async fn resume(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.engine().cluster().resume(call.context(), NodeId(call.path_number("node")?)).await?))
}

pub(crate) async fn remove(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.engine().cluster().remove(call.context(), NodeId(call.path_number("node")?)).await?))
}
