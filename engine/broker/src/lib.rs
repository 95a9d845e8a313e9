//! Admission, shards and the dispatcher: all of a node's logic, with no runtime, disk or socket of its own.
//!
//! Each core has one [`Engine`]. Adapters and the simulator use nothing else.

mod admission;
pub mod agents;
pub mod backup;
mod cluster;
mod contract;
pub mod delivery;
mod engine;
mod inspect;
mod metrics;
mod observe;
mod partition;
mod publish;
mod request;
mod rpc;
mod settings;
mod shard;
mod spans;
mod topics;
mod trace;

pub use admission::{
    AUDIT_TOPIC, Action, AdminToken, AuditSettings, ClientCertificate, Connected, Context, ContextView, Credentials,
    JwtKeys, JwtRule, JwtSettings, KeyFetch, Principal, Rule, Scope, TenantRequest, TenantView, TokenRequest,
    TokenView, Trust,
};
pub use cluster::{ClusterHealth, ClusterStatus, NodeHealth, NodeState, NodeStatus};
pub use engine::Engine;
pub use inspect::Inspector;
pub use metrics::ClusterStats;
pub use observe::Observability;
pub use publish::{PartitionRoute, PublishFailure, PublishOutcome, Stored, TopicRoute};
pub use request::PendingReply;
pub use settings::{Advertised, ClusterSettings, Settings, StorageSettings};
pub use spans::{Occasion, Span, Step, TraceParent};
pub use topics::{Page, PartitionState, TopicRequest, TopicView};
pub use trace::Trace;
pub use weirline_control::{OnFull, Topology, Versions};
pub use weirline_core::{Code, Family, Histogram, Lane, Network, Problem, Redirect, Report, StartError, Timing};
pub use weirline_partition::{Appended, Dedup};
pub use weirline_runtime::{BodySize, Budget, Job, Reservation};
