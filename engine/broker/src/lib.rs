//! Admission, shards and the dispatcher: all of a node's logic, with no runtime, disk or socket of its own.
//!
//! Each core has one [`Engine`]. Adapters and the simulator use nothing else.

mod admission;
pub mod agents;
pub mod backup;
mod budget;
mod cluster;
mod contract;
pub mod delivery;
mod engine;
mod inspect;
mod metadata;
mod metrics;
mod network;
mod observe;
mod partition;
mod problem;
mod publish;
mod request;
mod rpc;
mod settings;
mod shard;
mod signal;
mod spans;
mod topics;
mod trace;

pub use admission::{
    AUDIT_TOPIC, Action, AdminToken, AuditSettings, ClientCertificate, Connected, Context, ContextView, Credentials,
    JwtKeys, JwtRule, JwtSettings, KeyFetch, Principal, Rule, Scope, TenantRequest, TenantView, TokenRequest,
    TokenView, Trust,
};
pub use budget::{BodySize, Budget, Reservation};
pub use cluster::{ClusterHealth, ClusterStatus, NodeHealth, NodeState, NodeStatus, StartError};
pub use engine::Engine;
pub use inspect::Inspector;
pub use metrics::{ClusterStats, Family, Histogram, Report};
pub use network::{Job, Lane, Network};
pub use observe::Observability;
pub use partition::{Appended, Dedup};
pub use problem::{Code, Problem, Redirect};
pub use publish::{PartitionRoute, PublishFailure, PublishOutcome, Stored, TopicRoute};
pub use request::PendingReply;
pub use settings::{Advertised, ClusterSettings, Settings, StorageSettings, Timing};
pub use spans::{Occasion, Span, Step, TraceParent};
pub use topics::{Page, PartitionState, TopicRequest, TopicView};
pub use trace::Trace;
pub use weirline_control::{OnFull, Topology, Versions};
