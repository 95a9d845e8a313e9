//! Refusing a request that passes a limit by itself.

use weirline_broker::Problem;

use crate::limits::{MEMBER_BYTES, NAME_BYTES};
use crate::{GroupError, Member};

pub(crate) fn check_group_name(name: &str) -> Result<(), GroupError> {
    if (1..=NAME_BYTES).contains(&name.len()) { Ok(()) } else { Err(GroupError::InvalidName) }
}

pub(crate) fn check_names<'a>(names: impl IntoIterator<Item = &'a String>) -> Result<(), GroupError> {
    if names.into_iter().all(|name| name.len() <= NAME_BYTES) {
        return Ok(());
    }
    let detail = format!("a member id, an instance id, a rack or a protocol's name has at most {NAME_BYTES} bytes");
    Err(Problem::invalid(detail).into())
}

pub(crate) fn check_member(member: &Member) -> Result<(), GroupError> {
    if member.bytes() <= MEMBER_BYTES {
        return Ok(());
    }
    Err(Problem::invalid(format!("a member and its subscription may take {MEMBER_BYTES} bytes")).into())
}
