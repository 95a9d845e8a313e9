//! Joins a node's parts behind one small interface. It has no runtime, disk or socket of its own.
//!
//! Each core has one [`Broker`]. Adapters, services and the simulator use nothing else.

mod broker;
mod cluster;
mod contract;
mod directory;
mod finder;
mod growth;
mod inspect;
mod keys;
mod lifecycle;
mod metrics;
mod observe;

mod publish;
mod schemas;
pub mod service;
mod settings;
mod spans;
mod topics;

pub use broker::Broker;
pub use cluster::ClusterAdmin;
pub use directory::{Directory, Leader, PartitionLog, TopicInfo, TopicKey};
pub use finder::{Finder, FoundEvent, FoundEvents};
pub use growth::GrowthView;
pub use inspect::Inspector;
pub use keys::Keys;
pub use metrics::{ClusterStats, Metrics};
pub use publish::{Numbered, PartitionRoute, PublishFailure, PublishOutcome, Publisher, Stored, TopicRoute};
pub use schemas::{SchemaOptions, SchemaView, Schemas};
pub use settings::{Advertised, GroupSettings, Observability, Settings, StorageSettings};
pub use spans::{Occasion, Span, Step, TraceParent};
pub use topics::{Page, PartitionState, TopicRequest, TopicView, Topics, Unreadable};
pub use weirline_access::{
    AUDIT_TOPIC, Access, Action, AdminToken, AuditSettings, ClientCertificate, Connected, Context, ContextView,
    Credentials, JwtKeys, JwtRule, JwtSettings, KeyFetch, Principal, Rule, Scope, TenantRequest, TenantView,
    TokenRequest, TokenView, Trust, Watch,
};
pub use weirline_archive::ObjectStore;
pub use weirline_cluster::{ClusterHealth, ClusterSettings, ClusterStatus, NodeHealth, NodeState, NodeStatus};
pub use weirline_control::{DEFAULT_RETENTION_MS, OnFull, Order, Resource, SCHEMA_BYTES, Site, Topology, Versions};
pub use weirline_core::{Code, Family, Histogram, Lane, Network, Problem, Redirect, Report, StartError, Timing};
pub use weirline_delivery as delivery;
pub use weirline_partition::{Appended, Chunk, Dedup, KeyEvent, kafka_sequence};
#[cfg(feature = "planted-faults")]
pub use weirline_partition::{planted_in_compaction, planted_in_growth, planted_in_tiering};
pub use weirline_runtime::{BodySize, Budget, Job, Reservation};
