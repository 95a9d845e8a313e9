//! The one entrance. Credentials become a [`Context`], and nothing outside this package can make one.
//!
//! `identity` says who a caller is, `rules` what they may do and `quotas` how much. `audit` records what was changed
//! and what was denied. Each core's [`Access`] joins them, and administers the tenants and their tokens.

#![forbid(unsafe_code)]

mod access;
mod audit;
mod context;
mod identity;
mod quotas;
mod rules;
mod settings;

pub use weirline_control::audit::AUDIT_TOPIC;

pub use self::access::{Access, TenantRequest, TenantView, Tenants, TokenRequest, TokenView, Tokens, Watch};
pub use self::audit::Audit;
pub use self::context::{Action, Context, ContextView, Principal, Scope};
pub use self::identity::{AdminToken, ClientCertificate, Credentials, JwtKeys, JwtRule, JwtSettings, KeyFetch, Trust};
pub use self::quotas::{Connected, Quotas};
pub use self::rules::{EventCheck, Rule, check_name, check_pattern};
pub use self::settings::{AuditSettings, Settings};
