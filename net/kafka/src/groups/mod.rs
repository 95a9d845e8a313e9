//! The requests of consumer groups and share groups, translated for the coordinator.

mod admin;
mod assigned;
mod classic;
mod commits;
mod find;
mod share;

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use weirline_broker::Code;
use weirline_groups::{Client, GroupError, Identity};

pub(crate) use self::admin::{delete, describe, describe_consumers, describe_shares, list};
pub(crate) use self::assigned::{consumer_heartbeat, share_heartbeat};
pub(crate) use self::classic::{heartbeat, join, leave, sync};
pub(crate) use self::commits::{commit, delete_commits, fetch_commits};
pub(crate) use self::find::find_coordinator;
pub(crate) use self::share::{ShareSession, share_acknowledge, share_fetch};
use crate::call::Call;
use crate::errors;

pub(crate) fn error_of(error: &GroupError) -> ResponseError {
    match error {
        GroupError::NotCoordinator => ResponseError::NotCoordinator,
        GroupError::InvalidName => ResponseError::InvalidGroupId,
        GroupError::NotFound | GroupError::OtherKind(_) => ResponseError::GroupIdNotFound,
        GroupError::NotEmpty => ResponseError::NonEmptyGroup,
        GroupError::UnknownMember => ResponseError::UnknownMemberId,
        GroupError::MemberIdRequired(_) => ResponseError::MemberIdRequired,
        GroupError::IllegalGeneration => ResponseError::IllegalGeneration,
        GroupError::RebalanceInProgress => ResponseError::RebalanceInProgress,
        GroupError::InconsistentProtocol => ResponseError::InconsistentGroupProtocol,
        GroupError::InvalidSessionTimeout => ResponseError::InvalidSessionTimeout,
        GroupError::FencedInstance => ResponseError::FencedInstanceId,
        GroupError::UnreleasedInstance => ResponseError::UnreleasedInstanceId,
        GroupError::FencedEpoch => ResponseError::FencedMemberEpoch,
        GroupError::StaleEpoch => ResponseError::StaleMemberEpoch,
        GroupError::UnsupportedAssignor => ResponseError::UnsupportedAssignor,
        GroupError::InvalidPattern(_) => ResponseError::InvalidRegularExpression,
        GroupError::TooManyMembers | GroupError::NoRoom => ResponseError::GroupMaxSizeReached,
        GroupError::MetadataTooLarge => ResponseError::OffsetMetadataTooLarge,
        GroupError::UnknownPartition => ResponseError::UnknownTopicOrPartition,
        GroupError::Subscribed => ResponseError::GroupSubscribedToTopic,
        GroupError::TopicForbidden(_) => ResponseError::TopicAuthorizationFailed,
        GroupError::Problem(problem) => match problem.code {
            Code::Unauthenticated | Code::Forbidden => ResponseError::GroupAuthorizationFailed,
            Code::Invalid | Code::TooLarge => ResponseError::InvalidRequest,
            Code::Quota | Code::Conflict | Code::TopologyOff => ResponseError::PolicyViolation,
            // The one code that every client retries, after every request.
            _ => ResponseError::NotCoordinator,
        },
    }
}

fn code_of<T>(result: &Result<T, GroupError>) -> i16 {
    result.as_ref().err().map_or(0, |error| error_of(error).code())
}

fn message_of<T>(result: &Result<T, GroupError>) -> Option<StrBytes> {
    result.as_ref().err().map(|error| errors::text(error.to_string()))
}

fn identity(member: &StrBytes, instance: &Option<StrBytes>) -> Identity {
    Identity { member: member.to_string(), instance: instance.as_ref().map(StrBytes::to_string) }
}

fn client(call: &Call<'_>) -> Client {
    Client { id: call.client_id.to_string(), host: format!("/{}", call.connection.address.ip()) }
}
