//! FindCoordinator.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{BrokerId, FindCoordinatorRequest, FindCoordinatorResponse};
use kafka_protocol::protocol::StrBytes;

use super::error_of;
use crate::brokers::{self, Endpoint};
use crate::call::Call;
use crate::{errors, transactions};

const GROUP: i8 = 0;
const TRANSACTION: i8 = 1;

async fn find(call: &Call<'_>, key_type: i8, key: &str) -> Result<Endpoint, (ResponseError, Option<StrBytes>)> {
    let refusal = |error, detail: &str| (error, Some(errors::text(detail)));
    match key_type {
        GROUP => {}
        TRANSACTION => return Err(transactions::refuse(call)),
        _ => return Err(refusal(ResponseError::InvalidRequest, "only groups have a coordinator")),
    }
    let found = call.unless_interrupted(call.services.groups.members.find_coordinator(call.context, key)).await;
    let unavailable = |detail: &str| refusal(ResponseError::CoordinatorNotAvailable, detail);
    let core = found.ok_or_else(|| unavailable("the node is stopping"))?.map_err(|error| match error_of(&error) {
        ResponseError::NotCoordinator => unavailable(&error.to_string()),
        code => refusal(code, &error.to_string()),
    })?;
    brokers::endpoint(call.broker, core)
        .ok_or_else(|| unavailable(&format!("node {} does not listen for Kafka", core.node)))
}

pub(crate) async fn find_coordinator(call: &Call<'_>, request: FindCoordinatorRequest) -> FindCoordinatorResponse {
    let answer = async |key: StrBytes| match find(call, request.key_type, &key).await {
        Ok(Endpoint { id, host, port }) => Coordinator::default()
            .with_key(key)
            .with_node_id(id)
            .with_host(host)
            .with_port(port)
            .with_error_message(None),
        Err((error, message)) => {
            let nobody = Coordinator::default().with_key(key).with_node_id(BrokerId(-1)).with_port(-1);
            nobody.with_error_code(error.code()).with_error_message(message)
        }
    };
    let mut response = FindCoordinatorResponse::default();
    if call.version < 4 {
        let found = answer(request.key).await;
        (response.node_id, response.host, response.port) = (found.node_id, found.host, found.port);
        (response.error_code, response.error_message) = (found.error_code, found.error_message);
    }
    for key in request.coordinator_keys {
        response.coordinators.push(answer(key).await);
    }
    response
}
