//! JoinGroup, SyncGroup, Heartbeat and LeaveGroup.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{
    HeartbeatRequest, HeartbeatResponse, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest, LeaveGroupResponse,
    SyncGroupRequest, SyncGroupResponse,
};
use kafka_protocol::protocol::StrBytes;
use weirline_groups::{GroupError, Join, Kind, Sync};

use super::{client, code_of, error_of, identity};
use crate::call::Call;

/// The topics of a consumer's subscription, which in every version follow the version's number.
fn subscribed_topics(subscription: &[u8]) -> Option<BTreeSet<String>> {
    let (count, mut rest) = subscription.get(2..)?.split_first_chunk()?;
    let mut topics = BTreeSet::new();
    for _ in 0..i32::from_be_bytes(*count) {
        let (length, text) = rest.split_first_chunk()?;
        let (name, after) = text.split_at_checked(u16::from_be_bytes(*length).into())?;
        topics.insert(str::from_utf8(name).ok()?.to_owned());
        rest = after;
    }
    Some(topics)
}

pub(crate) async fn join(call: &Call<'_>, request: JoinGroupRequest) -> JoinGroupResponse {
    let subscription = request.protocols.first().filter(|_| &*request.protocol_type == Kind::Consumer.name());
    let join = Join {
        who: identity(&request.member_id, &request.group_instance_id),
        client: client(call),
        session_timeout_ms: request.session_timeout_ms.try_into().unwrap_or(0),
        rebalance_timeout_ms: request.rebalance_timeout_ms.try_into().unwrap_or(0),
        protocol_type: request.protocol_type.to_string(),
        topics: subscription.and_then(|protocol| subscribed_topics(&protocol.metadata)).unwrap_or_default(),
        protocols: request.protocols.into_iter().map(|it| (it.name.to_string(), it.metadata)).collect(),
        takes_id_first: call.version >= 4,
        can_skip_assignment: call.version >= 9,
    };
    let joined =
        call.unless_interrupted(call.services.groups.members.join(call.context, &request.group_id, join)).await;
    let refusal =
        |error: ResponseError, id| JoinGroupResponse::default().with_error_code(error.code()).with_member_id(id);
    let joined = match joined.unwrap_or(Err(GroupError::NotCoordinator)) {
        Ok(joined) => joined,
        Err(GroupError::MemberIdRequired(id)) => return refusal(ResponseError::MemberIdRequired, id.into()),
        Err(GroupError::OtherKind(_)) => return refusal(ResponseError::InconsistentGroupProtocol, request.member_id),
        Err(error) => return refusal(error_of(&error), request.member_id),
    };
    let members = joined.members.into_iter().map(|(who, metadata)| {
        let member = JoinGroupResponseMember::default().with_member_id(who.member.into()).with_metadata(metadata);
        member.with_group_instance_id(who.instance.map(StrBytes::from))
    });
    JoinGroupResponse::default()
        .with_generation_id(joined.generation)
        .with_protocol_type(Some(joined.protocol_type.into()))
        .with_protocol_name(Some(joined.protocol.into()))
        .with_leader(joined.leader.into())
        .with_skip_assignment(joined.skips_assignment)
        .with_member_id(joined.member.into())
        .with_members(members.collect())
}

pub(crate) async fn sync(call: &Call<'_>, request: SyncGroupRequest) -> SyncGroupResponse {
    let sync = Sync {
        who: identity(&request.member_id, &request.group_instance_id),
        generation: request.generation_id,
        protocol_type: request.protocol_type.map(|it| it.to_string()),
        protocol: request.protocol_name.map(|it| it.to_string()),
        assignments: request.assignments.into_iter().map(|it| (it.member_id.to_string(), it.assignment)).collect(),
    };
    let synced =
        call.unless_interrupted(call.services.groups.members.sync(call.context, &request.group_id, sync)).await;
    match synced.unwrap_or(Err(GroupError::NotCoordinator)) {
        Ok(synced) => SyncGroupResponse::default()
            .with_protocol_type(Some(synced.protocol_type.into()))
            .with_protocol_name(Some(synced.protocol.into()))
            .with_assignment(synced.assignment),
        Err(error) => SyncGroupResponse::default().with_error_code(error_of(&error).code()),
    }
}

pub(crate) async fn heartbeat(call: &Call<'_>, request: HeartbeatRequest) -> HeartbeatResponse {
    let who = identity(&request.member_id, &request.group_instance_id);
    let renewed =
        call.services.groups.members.renew(call.context, &request.group_id, &who, request.generation_id).await;
    HeartbeatResponse::default().with_error_code(code_of(&renewed))
}

pub(crate) async fn leave(call: &Call<'_>, request: LeaveGroupRequest) -> LeaveGroupResponse {
    let leaving: Vec<_> = match call.version {
        ..3 => vec![identity(&request.member_id, &None)],
        _ => request.members.iter().map(|member| identity(&member.member_id, &member.group_instance_id)).collect(),
    };
    let count = leaving.len();
    let answers = match call.services.groups.members.leave(call.context, &request.group_id, leaving).await {
        Ok(answers) => answers,
        Err(GroupError::UnknownMember) => vec![Err(GroupError::UnknownMember); count],
        Err(error) => return LeaveGroupResponse::default().with_error_code(error_of(&error).code()),
    };
    if call.version < 3 {
        return LeaveGroupResponse::default().with_error_code(code_of(&answers[0]));
    }
    let members = request.members.into_iter().zip(answers).map(|(member, answer)| {
        let response = MemberResponse::default().with_member_id(member.member_id).with_error_code(code_of(&answer));
        response.with_group_instance_id(member.group_instance_id)
    });
    LeaveGroupResponse::default().with_members(members.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subscription_gives_its_topics_and_one_that_is_cut_short_gives_none() {
        let subscription = b"\0\x03\0\0\0\x02\0\x01a\0\x02bc\xff\xff\xff\xff";
        assert_eq!(subscribed_topics(subscription), Some(["a".to_owned(), "bc".to_owned()].into()));
        assert!((0..13).all(|length| subscribed_topics(&subscription[..length]).is_none()));
        assert_eq!(subscribed_topics(b"\0\0\x7f\xff\xff\xff"), None);
    }
}
