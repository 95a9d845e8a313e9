//! A share group's settings under Kafka's names.

use kafka_protocol::ResponseError;
use weirline_groups::{GroupError, ShareSetting, Shares};

use super::settings::Config;
use crate::call::Call;
use crate::errors::Refusal;
use crate::groups::error_of;

const START: &str = "share.auto.offset.reset";
const LOCK: &str = "share.record.lock.duration.ms";
const ATTEMPTS: &str = "share.delivery.count.limit";
/// There are no transactions, so either level holds.
const ISOLATION: &str = "share.isolation.level";
pub(super) const NAMES: [&str; 3] = [START, LOCK, ATTEMPTS];

fn refusal(error: GroupError) -> Refusal {
    let code = match error_of(&error) {
        ResponseError::InvalidRequest => ResponseError::InvalidConfig,
        ResponseError::NotCoordinator => ResponseError::RequestTimedOut,
        code => code,
    };
    Refusal::new(code, error.to_string())
}

pub(super) async fn describe(call: &Call<'_>, group: &str) -> Result<Vec<Config>, Refusal> {
    let own = call.services.groups.shares.defaults(call.context, group).await.map_err(refusal)?;
    let (lock_ms, attempts) = Shares::usual();
    Ok(vec![
        Config::new(START, if own.from_earliest { "earliest" } else { "latest" }, "latest"),
        Config::new(LOCK, own.ack_timeout_ms.unwrap_or(lock_ms), lock_ms),
        Config::new(ATTEMPTS, own.max_attempts.unwrap_or(attempts), attempts),
    ])
}

/// A change without a value goes back to the default. Of a setting's changes the last counts.
pub(super) async fn alter(
    call: &Call<'_>,
    group: &str,
    changes: Vec<(&str, Option<&str>)>,
    validate_only: bool,
) -> Result<(), Refusal> {
    let (mut start, mut lock, mut attempts) = (None, None, None);
    for (name, value) in changes {
        let invalid = |detail: &str| Refusal::new(ResponseError::InvalidConfig, format!("{name} {detail}"));
        let number = || value.map(str::parse::<u32>).transpose().map_err(|_| invalid("must be a number"));
        match (name, value) {
            (START, None | Some("latest" | "earliest")) => {
                start = Some(ShareSetting::FromEarliest(value == Some("earliest")))
            }
            (START, _) => {
                return Err(invalid("must be earliest or latest; to start at a time, make the subscription first"));
            }
            (LOCK, _) => lock = Some(ShareSetting::AckTimeoutMs(number()?.map(u64::from))),
            (ATTEMPTS, _) => attempts = Some(ShareSetting::MaxAttempts(number()?)),
            (ISOLATION, None | Some("read_committed" | "read_uncommitted")) => {}
            _ => return Err(invalid(&format!("cannot be set so; a group has {}", NAMES.join(", ")))),
        }
    }
    let settings = [start, lock, attempts].into_iter().flatten().collect();
    call.services.groups.shares.configure(call.context, group, settings, validate_only).await.map_err(refusal)
}
