//! The bytes of format 1's entries and checkpoints.

use bytes::Bytes;

use super::command::Kind;
use super::{Command, Remains};
use crate::State;
use crate::codec::{self, DecodeError};

pub(crate) const VERSION: u8 = 1;
/// The places in [`crate::Command`] of the variants that have changed their shape.
const FORM: u8 = 1;
const RAISE_FLOORS: u8 = 14;
const DELIVERY: u8 = 15;

pub(crate) fn decode_command(bytes: &[u8]) -> Result<Command, DecodeError> {
    let kind = match bytes.get(1) {
        Some(&FORM) => Kind::Form(codec::decode::<(u8, _)>(bytes)?.1),
        Some(&RAISE_FLOORS) => Kind::RaiseFloors(codec::decode::<(u8, _)>(bytes)?.1),
        Some(&DELIVERY) => Kind::Delivery(codec::decode::<(u8, _)>(bytes)?.1),
        _ => Kind::Kept(codec::decode(bytes)?),
    };
    Ok(Command(Box::new(kind)))
}

pub(crate) fn decode_state(bytes: &[u8]) -> Result<State, DecodeError> {
    let stores;
    let mut state = State::default();
    (
        (state.applied_index, state.cluster, state.members, state.topics, state.tenants, state.agents),
        stores,
        (state.restore, state.last_incarnation, state.last_session, state.retired_disks),
    ) = codec::decode(bytes)?;
    state.format1 = Some(Remains::InUse(stores));
    Ok(state)
}

/// The checkpoint that release 0.1.0 would write, if that release may yet have to read it.
pub(crate) fn encode_state(state: &State) -> Option<Bytes> {
    let Some(Remains::InUse(stores)) = &state.format1 else { return None };
    let fields = (
        (state.applied_index, &state.cluster, &state.members, &state.topics, &state.tenants, &state.agents),
        stores,
        (state.restore, state.last_incarnation, state.last_session, &state.retired_disks),
    );
    Some(codec::encode_as(VERSION, &fields))
}
