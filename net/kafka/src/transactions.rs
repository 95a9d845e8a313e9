//! Ids for idempotent producers, and the refusal of transactional ones.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse, ProducerId};
use kafka_protocol::protocol::StrBytes;

use crate::call::Call;

pub(crate) const REFUSAL: &str =
    "Weirline does not support transactions; remove transactional.id and use enable.idempotence=true";

/// The code is the one at which every client stops at once. Others make some of them retry until their timeout.
pub(crate) fn refuse(call: &Call<'_>) -> (ResponseError, Option<StrBytes>) {
    let (address, name) = (call.connection.address, &call.client_id);
    call.server.warn(format_args!("refusing the Kafka client {name:.100?} at {address}: {REFUSAL}"));
    (ResponseError::TransactionalIdAuthorizationFailed, Some(REFUSAL.into()))
}

/// A producer that asks again gets a new id, as in Kafka.
pub(crate) async fn init_producer_id(call: &Call<'_>, request: InitProducerIdRequest) -> InitProducerIdResponse {
    let response = InitProducerIdResponse::default();
    match request.transactional_id {
        Some(_) => response.with_error_code(refuse(call).0.code()).with_producer_epoch(-1),
        None => response.with_producer_id(ProducerId(call.broker.publisher().new_kafka_producer().0 as i64)),
    }
}
