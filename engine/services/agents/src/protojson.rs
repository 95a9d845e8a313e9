//! Readers for the forms that ProtoJSON allows beside the usual one: `null` for a field that is not set, a number for
//! an enum, and a string or an exponent for an integer.

use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::{Part, Role, TaskState};

/// In the order of their numbers, from 1.
const ROLES: [Role; 2] = [Role::User, Role::Agent];
const STATES: [TaskState; 8] = [
    TaskState::Submitted,
    TaskState::Working,
    TaskState::Completed,
    TaskState::Failed,
    TaskState::Canceled,
    TaskState::InputRequired,
    TaskState::Rejected,
    TaskState::AuthRequired,
];

pub(super) fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(json: D) -> Result<T, D::Error> {
    Option::deserialize(json).map(Option::unwrap_or_default)
}

/// An `int32` that is not negative.
fn natural(value: &Value) -> Option<usize> {
    let number: f64 = match value {
        Value::String(text) => text.parse().ok()?,
        number => number.as_f64()?,
    };
    (number.fract() == 0.0 && (0.0..=f64::from(i32::MAX)).contains(&number)).then_some(number as usize)
}

pub fn count<'de, D: Deserializer<'de>>(json: D) -> Result<Option<usize>, D::Error> {
    let wrong = || D::Error::custom(format!("it must be a whole number from 0 to {}", i32::MAX));
    Option::<Value>::deserialize(json)?.map(|value| natural(&value).ok_or_else(wrong)).transpose()
}

/// `None` for the enum's value 0, whose name is `unspecified`.
fn variant<'de, D: Deserializer<'de>, T: DeserializeOwned + Copy>(
    json: D,
    unspecified: &str,
    numbered: &[T],
) -> Result<Option<T>, D::Error> {
    let value = Value::deserialize(json)?;
    match (natural(&value), &value) {
        (Some(0), _) | (_, Value::Null) => Ok(None),
        (Some(number), _) if number <= numbered.len() => Ok(Some(numbered[number - 1])),
        (None, Value::String(name)) if name.is_empty() || name == unspecified => Ok(None),
        (None, Value::String(_)) => T::deserialize(value).map(Some).map_err(D::Error::custom),
        _ => Err(D::Error::custom(format!("it must be a name, or a number from 0 to {}", numbered.len()))),
    }
}

pub(super) fn role<'de, D: Deserializer<'de>>(json: D) -> Result<Option<Role>, D::Error> {
    variant(json, "ROLE_UNSPECIFIED", &ROLES)
}

pub fn optional_state<'de, D: Deserializer<'de>>(json: D) -> Result<Option<TaskState>, D::Error> {
    variant(json, "TASK_STATE_UNSPECIFIED", &STATES)
}

pub(super) fn state<'de, D: Deserializer<'de>>(json: D) -> Result<TaskState, D::Error> {
    optional_state(json)?.ok_or_else(|| D::Error::custom("state must be given"))
}

/// A `null` is a value of `data`, unless the part has other content.
pub(super) fn parts<'de, D: Deserializer<'de>>(json: D) -> Result<Vec<Part>, D::Error> {
    let mut parts: Vec<Part> = or_default(json)?;
    for part in parts.iter_mut().filter(|part| part.text.is_some() || part.raw.is_some() || part.url.is_some()) {
        part.data.take_if(|data| data.get() == "null");
    }
    Ok(parts)
}

/// The name that a field has in the `.proto` file, under which it is read too.
pub(super) fn snake_case(name: &str) -> String {
    let letters =
        |letter: char| letter.is_ascii_uppercase().then_some('_').into_iter().chain([letter.to_ascii_lowercase()]);
    name.chars().flat_map(letters).collect()
}
