//! The requests and answers of links, in the JSON shapes of the HTTP API.

use serde::{Deserialize, Serialize};
use weirline_broker::Problem;
use weirline_broker::delivery::given;

/// Creates or changes a link. An omitted field keeps its value.
#[derive(Clone, Default, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LinkRequest {
    /// The URL of a node of the source, or of several, with commas between.
    pub server: Option<String>,
    /// For the source. It is never shown, and is not kept for another server.
    #[serde(deserialize_with = "given")]
    #[schemars(extend("writeOnly" = true))]
    pub token: Option<Option<String>>,
    /// The certificates, in PEM, of the authorities to trust for the source, beside the system's.
    #[serde(deserialize_with = "given")]
    pub ca: Option<Option<String>>,
    /// The source's tenant, if the token is its admin token.
    #[serde(deserialize_with = "given")]
    pub tenant: Option<Option<String>>,
    /// A topic's name, in which each `*` stands for any run of characters.
    #[schemars(pattern(r"^[A-Za-z0-9._*-]{1,200}$"))]
    pub topics: Option<String>,
}

pub(crate) fn check_pattern(topics: &str) -> Result<(), Problem> {
    let in_pattern = |byte: u8| byte.is_ascii_alphanumeric() || b"._-*".contains(&byte);
    if (1..=200).contains(&topics.len()) && topics.bytes().all(in_pattern) {
        return Ok(());
    }
    Err(Problem::invalid("topics must be 1 to 200 letters, digits, '.', '_' and '-', with '*' for any run of them"))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LinkState {
    Connecting,
    Running,
    /// It keeps trying.
    Failing,
    /// The source has another history than the one that was mirrored.
    Diverged,
    /// Until the restore that brought it is resumed.
    Held,
    /// The token that gave it has been revoked. Give it again to resume.
    Suspended,
    Promoted,
}

#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
#[schemars(rename = "Link")]
pub struct LinkView {
    pub name: String,
    pub server: String,
    pub ca: Option<String>,
    pub tenant: Option<String>,
    pub topics: String,
    pub has_token: bool,
    pub state: LinkState,
    /// Why it has stopped or is failing, or else the first problem of a topic.
    pub problem: Option<String>,
    /// The events that the source had when it last answered, and that are not here.
    pub lag_events: Option<u64>,
    /// How long ago the mirrors last had all that the source had. It grows through an outage.
    pub lag_seconds: Option<f64>,
    pub mirrors: Vec<MirrorView>,
}

#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
#[schemars(rename = "Mirror")]
pub struct MirrorView {
    pub topic: String,
    pub lag_events: Option<u64>,
    pub lag_seconds: Option<f64>,
    pub problem: Option<String>,
}
