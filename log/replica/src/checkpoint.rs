//! A group's state after one entry: what the replica must know, then the machine's own bytes.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirline_store::LogPosition;

use crate::members::Members;

const VERSION: u8 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub position: LogPosition,
    /// No entry up to `position` is newer.
    pub timestamp_ms: u64,
    pub members: Members,
}

#[derive(Clone, Debug)]
pub(crate) struct Checkpoint {
    pub summary: Summary,
    pub machine: Bytes,
    /// The whole, as it is stored and sent.
    pub encoded: Bytes,
}

impl Checkpoint {
    pub fn new(summary: Summary, machine: &[u8]) -> Checkpoint {
        let mut bytes = postcard::to_extend(&summary, vec![VERSION]).expect("a Vec takes any length");
        let summary_bytes = bytes.len();
        bytes.extend_from_slice(machine);
        let encoded = Bytes::from(bytes);
        Checkpoint { summary, machine: encoded.slice(summary_bytes..), encoded }
    }

    pub fn decode(encoded: Bytes) -> Result<Checkpoint, String> {
        let Some((&VERSION, body)) = encoded.split_first() else {
            return Err(format!("it has version {}; this build reads {VERSION}", encoded.first().unwrap_or(&0)));
        };
        match postcard::take_from_bytes::<Summary>(body) {
            Ok((summary, machine)) if summary.members.is_valid() || summary.members == Members::default() => {
                Ok(Checkpoint { summary, machine: encoded.slice(encoded.len() - machine.len()..), encoded })
            }
            _ => Err("it is malformed".into()),
        }
    }
}
