//! Why a group refuses a request. Clients act on each of these in a way of its own.

use weirline_broker::Problem;
use weirline_broker::service::cursors::Kind;

use crate::limits::{MEMBERS, METADATA_BYTES, NAME_BYTES, SESSION_TIMEOUT_MS, TENANT_BYTES};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum GroupError {
    /// The request may have taken effect.
    #[error("this core is not the group's coordinator; find it again")]
    NotCoordinator,
    #[error("a group's name has 1 to {NAME_BYTES} bytes")]
    InvalidName,
    #[error("there is no such group")]
    NotFound,
    #[error("the group still has members")]
    NotEmpty,
    #[error("the group has no such member")]
    UnknownMember,
    #[error("join again with the member id {0:?}")]
    MemberIdRequired(String),
    #[error("the group is in another generation")]
    IllegalGeneration,
    #[error("the group is rebalancing")]
    RebalanceInProgress,
    #[error("the member shares no protocol with the others")]
    InconsistentProtocol,
    #[error("this is a {} group; stop its members before you change the protocol, and give a share group a name of its own", .0.name())]
    OtherKind(Kind),
    #[error("the session timeout must be from {} to {} ms", SESSION_TIMEOUT_MS.start(), SESSION_TIMEOUT_MS.end())]
    InvalidSessionTimeout,
    #[error("another member has taken this instance id")]
    FencedInstance,
    #[error("the member with this instance id has not left")]
    UnreleasedInstance,
    #[error("the member's epoch is over; give up all partitions and join again")]
    FencedEpoch,
    #[error("the member is in another epoch; try again after the next heartbeat")]
    StaleEpoch,
    #[error("the assignors are \"uniform\" and \"range\"")]
    UnsupportedAssignor,
    #[error("the pattern is not valid: {0}")]
    InvalidPattern(String),
    #[error("a group can have at most {MEMBERS} members")]
    TooManyMembers,
    #[error("a tenant's groups may take {TENANT_BYTES} bytes at one coordinator; delete some")]
    NoRoom,
    #[error("a commit's metadata has at most {METADATA_BYTES} bytes")]
    MetadataTooLarge,
    #[error("there is no such topic or partition")]
    UnknownPartition,
    #[error("a member of the group subscribes to the topic")]
    Subscribed,
    /// The caller may use the group, and not this topic.
    #[error("{}", .0.detail)]
    TopicForbidden(Problem),
    #[error("{}", .0.detail)]
    Problem(Problem),
}

impl From<Problem> for GroupError {
    fn from(problem: Problem) -> GroupError {
        GroupError::Problem(problem)
    }
}
