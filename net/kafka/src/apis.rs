//! The requests that are served, with their versions and handlers.

use std::ops::RangeInclusive;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{ApiKey, ApiVersionsResponse};
use weirline_broker::Reservation;

use crate::answer::Answer;
use crate::call::Call;
use crate::errors::Close;
use crate::request::Request;
use crate::{admin, fetch, groups, metadata, offsets, transactions};

pub(crate) struct Api {
    pub key: ApiKey,
    pub name: &'static str,
    pub versions: RangeInclusive<i16>,
}

macro_rules! apis {
    ([$($own:ident: $own_versions:expr,)*] $($key:ident: $versions:expr => $handler:path,)*) => {
        const APIS: &[Api] = &[
            $(Api { key: ApiKey::$own, name: stringify!($own), versions: $own_versions },)*
            $(Api { key: ApiKey::$key, name: stringify!($key), versions: $versions },)*
        ];

        /// `memory` comes with the length of the request's frame.
        pub(crate) fn dispatch<'a>(
            call: &'a Call<'a>,
            request: Request,
            memory: (Reservation, usize),
        ) -> LocalBoxFuture<'a, Result<Answer, Close>> {
            match request.key {
                $(ApiKey::$key => call.answer(request, memory, $handler).boxed_local(),)*
                key => unreachable!("the connection answers {key:?} itself"),
            }
        }

        /// Decodes a request as its handler would.
        #[cfg(any(test, feature = "fuzzing"))]
        pub(crate) fn decode(request: &mut Request) {
            use kafka_protocol::messages::{ProduceRequest, SaslAuthenticateRequest, SaslHandshakeRequest};

            fn as_for<'a, R: kafka_protocol::protocol::Decodable, S>(
                request: &mut Request,
                _: impl AsyncFnOnce(&Call<'a>, R) -> S,
            ) {
                drop(request.decode::<R>());
            }
            match request.key {
                $(ApiKey::$key => as_for(request, $handler),)*
                ApiKey::Produce => drop(request.decode::<ProduceRequest>()),
                ApiKey::SaslHandshake => drop(request.decode::<SaslHandshakeRequest>()),
                ApiKey::SaslAuthenticate => drop(request.decode::<SaslAuthenticateRequest>()),
                _ => {}
            }
        }
    };
}

apis! {
    // The connection answers these itself.
    [
        Produce: 0..=13,
        ApiVersions: 0..=4,
        SaslHandshake: 0..=1,
        SaslAuthenticate: 0..=2,
    ]
    Metadata: 0..=13 => metadata::metadata,
    DescribeCluster: 0..=2 => metadata::describe_cluster,
    InitProducerId: 0..=5 => transactions::init_producer_id,
    Fetch: 4..=18 => fetch::fetch,
    ListOffsets: 1..=11 => offsets::list,
    OffsetForLeaderEpoch: 2..=4 => offsets::for_leader_epoch,
    CreateTopics: 2..=7 => admin::create_topics,
    DeleteTopics: 1..=6 => admin::delete_topics,
    CreatePartitions: 0..=3 => admin::create_partitions,
    DescribeConfigs: 1..=4 => admin::describe_configs,
    AlterConfigs: 0..=2 => admin::alter_configs,
    IncrementalAlterConfigs: 0..=1 => admin::alter_configs_incrementally,
    FindCoordinator: 0..=6 => groups::find_coordinator,
    JoinGroup: 0..=9 => groups::join,
    SyncGroup: 0..=5 => groups::sync,
    Heartbeat: 0..=4 => groups::heartbeat,
    LeaveGroup: 0..=5 => groups::leave,
    OffsetCommit: 2..=9 => groups::commit,
    OffsetFetch: 1..=9 => groups::fetch_commits,
    OffsetDelete: 0..=0 => groups::delete_commits,
    ListGroups: 0..=5 => groups::list,
    DescribeGroups: 0..=6 => groups::describe,
    DeleteGroups: 0..=2 => groups::delete,
    ConsumerGroupHeartbeat: 0..=1 => groups::consumer_heartbeat,
    ConsumerGroupDescribe: 0..=1 => groups::describe_consumers,
    ShareGroupHeartbeat: 1..=1 => groups::share_heartbeat,
    ShareGroupDescribe: 1..=1 => groups::describe_shares,
    ShareFetch: 1..=2 => groups::share_fetch,
    ShareAcknowledge: 1..=2 => groups::share_acknowledge,
}

/// The request's API, if it is served in that version. A client may ask for the versions in any.
pub(crate) fn of(request: &Request) -> Result<&'static Api, Close> {
    let (key, version) = (request.key, request.version());
    match APIS.iter().find(|api| api.key == key) {
        Some(api) if api.versions.contains(&version) || key == ApiKey::ApiVersions => Ok(api),
        Some(Api { versions, .. }) => Err(Close::Because(format!(
            "it sent version {version} of {key:?}, and versions {} to {} are served",
            versions.start(),
            versions.end()
        ))),
        None => Err(Close::Because(format!("it sent {key:?}, a request that Weirline does not serve"))),
    }
}

/// A version that is too new is answered in version 0, from which the client learns what to send.
pub(crate) fn versions(api: &Api, request: &Request) -> Result<Answer, Close> {
    let listed = |api: &Api| {
        let entry = ApiVersion::default().with_api_key(api.key as i16);
        entry.with_min_version(*api.versions.start()).with_max_version(*api.versions.end())
    };
    let mut response = ApiVersionsResponse::default().with_api_keys(APIS.iter().map(listed).collect());
    response.api_keys.sort_by_key(|api| api.api_key);
    let mut version = request.version();
    if !api.versions.contains(&version) {
        (response.error_code, version) = (ResponseError::UnsupportedVersion.code(), 0);
    }
    Answer::encode(request.header.correlation_id, version, &response, Default::default())
}
