//! Who is asking, and what they hold.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use serde::Serialize;
use weirline_control::{DEFAULT_TENANT, Grant, Permission, Precondition, SYSTEM_TENANT, State, TokenId};
use weirline_record::TenantId;
use weirline_record::time::format_rfc3339;

use crate::AUDIT_TOPIC;

/// The SHA-256 of a key, a rule or the admin token. So one that has changed is another.
pub(crate) type Voucher = [u8; 32];

/// What a caller wants to do with a topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Publish,
    Consume,
    Manage,
    /// Make, change, move and delete its subscriptions.
    Subscribe,
    /// See the topic's settings and partitions.
    Describe,
    /// See its subscriptions.
    Inspect,
    /// Copy it to another cluster, with its sinks' secrets.
    Mirror,
}

impl Action {
    fn is_given_by(self, permission: Permission) -> bool {
        match self {
            Action::Publish => permission == Permission::Publish,
            Action::Consume => permission == Permission::Consume,
            Action::Manage => permission == Permission::Manage,
            Action::Subscribe => matches!(permission, Permission::Subscribe | Permission::Manage),
            Action::Mirror => permission == Permission::Mirror,
            Action::Describe => true,
            Action::Inspect => permission != Permission::Publish,
        }
    }

    /// The grant that it takes, in words.
    pub fn needs(self) -> &'static str {
        match self {
            Action::Publish => "the publish grant",
            Action::Consume => "the consume grant",
            Action::Manage => "the manage grant",
            Action::Subscribe => "the subscribe or the manage grant",
            Action::Mirror => "the mirror grant",
            Action::Describe => "a grant",
            Action::Inspect => "the consume, the subscribe or the manage grant",
        }
    }
}

/// The part of a topic that an action is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope<'a> {
    /// The topic itself, or its events outside any subscription.
    Topic,
    Subscription(&'a str),
    /// It is enough that there could be one subscription on which the action is allowed.
    AnySubscription,
}

impl Scope<'_> {
    fn is_within(self, grant: &Grant, action: Action) -> bool {
        match self {
            Scope::Topic => grant.subscriptions.is_none() || matches!(action, Action::Publish | Action::Describe),
            Scope::Subscription(name) => grant.names_subscription(name),
            Scope::AnySubscription => true,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Principal {
    /// Anybody, on a node without authentication.
    Anonymous,
    Admin,
    Token(TokenId),
    /// A client certificate, by the token that stands for it.
    Certificate(TokenId),
    /// A JWT's `sub`, after its issuer's name if that has one.
    Jwt(Arc<str>),
    /// A part of the node itself.
    Internal(&'static str),
}

impl fmt::Display for Principal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Principal::Anonymous => f.write_str("anonymous"),
            Principal::Admin => f.write_str("admin"),
            Principal::Token(id) => write!(f, "token:{id}"),
            Principal::Certificate(id) => write!(f, "certificate:{id}"),
            Principal::Jwt(subject) => write!(f, "jwt:{subject}"),
            Principal::Internal(part) => write!(f, "node:{part}"),
        }
    }
}

/// What a credential stands for.
#[derive(Clone, Debug)]
pub(crate) struct Caller {
    pub tenant: TenantId,
    pub tenant_name: Arc<str>,
    pub principal: Principal,
    /// `None` is every action on each of the tenant's topics.
    pub grants: Option<Arc<[Grant]>>,
    pub monitor: bool,
    pub expires_ms: Option<u64>,
    /// What in the node's files a JWT or the admin token rests on.
    pub vouchers: Option<Arc<[Voucher]>>,
}

impl Caller {
    pub(crate) fn unlimited(tenant: TenantId, tenant_name: Arc<str>, principal: Principal) -> Caller {
        Caller { tenant, tenant_name, principal, grants: None, monitor: false, expires_ms: None, vouchers: None }
    }
}

/// Where a request came from, for the audit trail.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Origin {
    pub address: Option<SocketAddr>,
    pub operation: &'static str,
}

/// An admitted caller. Its quotas are those of its tenant.
#[derive(Clone, Debug)]
pub struct Context {
    pub(crate) caller: Caller,
    pub(crate) origin: Origin,
    pub(crate) trace: Option<Arc<str>>,
    pub(crate) precondition: Option<Arc<Precondition>>,
}

/// A context, as its own caller may see it.
#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
#[schemars(rename = "Caller")]
pub struct ContextView {
    pub tenant: Arc<str>,
    /// As the audit trail names the caller.
    pub principal: String,
    /// May administer the cluster and its tenants.
    pub operator: bool,
    pub monitor: bool,
    pub grants: Arc<[Grant]>,
    pub expires_at: Option<String>,
}

impl Context {
    pub(crate) fn internal(state: &State, tenant: TenantId, part: &'static str) -> Context {
        let name = state.tenants.get(tenant).map_or_else(|| "".into(), |tenant| tenant.name.clone());
        let caller = Caller::unlimited(tenant, name, Principal::Internal(part));
        Context { caller, origin: Origin { address: None, operation: part }, trace: None, precondition: None }
    }

    pub fn tenant(&self) -> TenantId {
        self.caller.tenant
    }

    pub fn tenant_name(&self) -> &str {
        &self.caller.tenant_name
    }

    pub fn principal(&self) -> &Principal {
        &self.caller.principal
    }

    /// A number that one client's requests share, and other hosts' or principals' do not.
    pub fn client(&self) -> u64 {
        let name = format!("{:?} {}", self.origin.address.map(|address| address.ip()), self.caller.principal);
        xxhash_rust::xxh3::xxh3_64(name.as_bytes())
    }

    /// The token whose revocation would end the caller's access.
    pub fn token(&self) -> Option<TokenId> {
        match self.caller.principal {
            Principal::Token(id) | Principal::Certificate(id) => Some(id),
            _ => None,
        }
    }

    /// When the caller's credential expires.
    pub fn expires_ms(&self) -> Option<u64> {
        self.caller.expires_ms
    }

    /// The request's W3C `traceparent`.
    pub fn trace(&self) -> Option<&str> {
        self.trace.as_deref()
    }

    /// Where the request came from.
    pub fn address(&self) -> Option<SocketAddr> {
        self.origin.address
    }

    /// What must hold for the request's change to be made.
    pub fn precondition(&self) -> Option<&Precondition> {
        self.precondition.as_deref()
    }

    /// Whether the caller administers the cluster.
    pub fn is_operator(&self) -> bool {
        matches!(self.caller.principal, Principal::Anonymous | Principal::Admin)
    }

    /// The tenant whose share of a core's memory the caller uses. The operator has a share of its own.
    pub fn payer(&self) -> Option<TenantId> {
        (!self.is_operator()).then(|| self.tenant())
    }

    /// Whether the caller may see figures of the whole cluster.
    pub fn is_monitor(&self) -> bool {
        self.is_operator() || self.caller.monitor
    }

    /// Whether the grants allow `action` on the tenant's topic of this name, be there one or not.
    pub fn may(&self, action: Action, topic: &str) -> bool {
        self.may_within(action, topic, Scope::Topic)
    }

    /// The same for a part of the topic.
    pub fn may_within(&self, action: Action, topic: &str, scope: Scope<'_>) -> bool {
        let grants = || self.grants_for(action, topic).filter(|grant| scope.is_within(grant, action));
        if topic != AUDIT_TOPIC {
            return self.caller.grants.is_none() || grants().next().is_some();
        }
        // The trail tells of every tenant, so no pattern reaches it and no other tenant does.
        let named = || grants().any(|grant| grant.topics == AUDIT_TOPIC);
        action != Action::Publish
            && (self.is_operator() || self.tenant() == SYSTEM_TENANT || self.tenant() == DEFAULT_TENANT && named())
    }

    /// Whether the grants allow `action` on every topic that the tenant has or may come to have.
    pub fn may_everywhere(&self, action: Action) -> bool {
        self.caller.grants.is_none() || self.grants_for(action, "*").any(|grant| Scope::Topic.is_within(grant, action))
    }

    /// Whether the grants allow `action` on a subscription of this name in some topic, which is what a consumer group asks.
    pub fn may_in_group(&self, action: Action, group: &str) -> bool {
        let gives =
            |grant: &Grant| grant.names_subscription(group) && grant.actions.iter().any(|&it| action.is_given_by(it));
        self.caller.grants.as_ref().is_none_or(|grants| grants.iter().any(gives))
    }

    /// Whether a publish grant on `topic` has no limit to types or sources.
    pub fn may_publish_any_event(&self, topic: &str) -> bool {
        self.caller.grants.is_none() || self.grants_for(Action::Publish, topic).any(|grant| !grant.limits_events())
    }

    pub(crate) fn grants_for<'a>(&'a self, action: Action, topic: &'a str) -> impl Iterator<Item = &'a Grant> {
        let gives = move |grant: &&Grant| grant.actions.iter().any(|&permission| action.is_given_by(permission));
        self.caller.grants.iter().flat_map(|grants| grants.iter()).filter(gives).filter(move |grant| grant.names(topic))
    }

    /// The same caller with every grant in its tenant, for work on its behalf once its rule has been checked.
    pub fn with_all_grants(&self) -> Context {
        Context { caller: Caller { grants: None, ..self.caller.clone() }, ..self.clone() }
    }

    pub fn view(&self) -> ContextView {
        let everything = || {
            let actions = vec![Permission::Publish, Permission::Consume, Permission::Manage];
            Arc::from([Grant::on("*", actions)])
        };
        ContextView {
            tenant: self.caller.tenant_name.clone(),
            principal: self.caller.principal.to_string(),
            operator: self.is_operator(),
            monitor: self.is_monitor(),
            grants: self.caller.grants.clone().unwrap_or_else(everything),
            expires_at: self.caller.expires_ms.map(format_rfc3339),
        }
    }
}
