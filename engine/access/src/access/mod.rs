//! One core's entrance: it admits callers, checks each operation of theirs, and ends their streams when they must end.

mod tenants;
mod tokens;

use std::cell::{Cell, OnceCell, RefCell};
use std::future::{pending, ready};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, join_all, select};
use serde::{Deserialize, Serialize};
use weirline_control::{Precondition, Resource, SYSTEM_TENANT, Topic};
use weirline_core::{Code, Core, FIRST_CORE, Problem, Report, Request};
use weirline_partition::Partitions;
use weirline_record::{Address, TenantId, TopicId};
use weirline_runtime::{Siblings, Signal};

pub use self::tenants::{TenantRequest, TenantView, Tenants};
pub use self::tokens::{TokenRequest, TokenView, Tokens};
use crate::context::{Caller, Origin};
use crate::identity::{Freshness, Identities, Rejection};
use crate::rules::{forbid, shown};
use crate::{
    AUDIT_TOPIC, Action, Audit, Context, Credentials, EventCheck, Principal, Quotas, Rule, Scope, Settings, Trust,
    check_name,
};

/// How long a change waits for a live node to apply it.
const SPREAD_LIMIT: Duration = Duration::from_secs(2);
/// The wall clock may step, so a wait for an expiry looks at it again after this long.
const CLOCK_INTERVAL: Duration = Duration::from_secs(10);

/// To a node's first core: answer once every core has applied the control log up to this index.
#[derive(Clone, Serialize, Deserialize)]
struct Apply(u64);

impl Request for Apply {
    const NAME: &'static str = "access.apply";
    type Response = ();
}

pub struct Access {
    pub audit: Audit,
    pub quotas: Rc<Quotas>,
    core: Rc<Core>,
    siblings: Siblings<Access>,
    identities: Rc<Identities>,
    freshness: Rc<Freshness>,
    /// A tenant, a token or the trusted keys have changed.
    changed: Signal,
    /// That of the tenants, as last announced.
    revision: Cell<u64>,
}

impl Access {
    pub fn new(core: &Rc<Core>, partitions: &Partitions, settings: &Settings) -> Rc<Access> {
        let changed = Signal::default();
        let access = Rc::new_cyclic(|me| Access {
            audit: Audit::new(core, partitions, settings),
            quotas: Quotas::new(core, partitions, &changed),
            core: core.clone(),
            siblings: core.cores.siblings(me),
            identities: Identities::new(core, settings.admin_token.as_deref(), &changed),
            freshness: Freshness::new(core, Duration::from_millis(settings.max_stale_ms)),
            changed,
            revision: Cell::new(0),
        });
        core.view.on_change(&access, |access, _| access.notice_tenants());
        core.peers.handle(&access, |access, Apply(index)| async move {
            access.core.runtime.timeout(SPREAD_LIMIT, access.core.view.reached(index)).await;
            // Each core is sent this after the entries that this one has applied.
            access.siblings.on_all(|_| ready(())).await;
            Ok(())
        });
        access
    }

    /// Starts the upkeep of every core. Called on the first, before the node serves.
    pub async fn start(&self) {
        self.core.runtime.spawn(self.quotas.clone().share());
        self.core.runtime.spawn(self.identities.clone().advertise_certificate());
        self.siblings.tell_all(|it| it.core.runtime.spawn(it.freshness.clone().keep_current(it.changed.clone())));
        self.audit.open_trail().await;
        self.siblings.on_all(|access| async move { access.audit.start() }).await;
    }

    pub fn tenants(&self) -> Tenants<'_> {
        Tenants { access: self, core: &self.core }
    }

    pub fn tokens(&self) -> Tokens<'_> {
        Tokens { access: self, core: &self.core }
    }

    /// Whether callers must say who they are.
    pub fn authenticates(&self) -> bool {
        self.identities.authenticates()
    }

    /// Called on each core. A credential that it no longer vouches for loses its streams.
    pub fn set_trust(&self, trust: Arc<Trust>) {
        self.identities.set_trust(trust);
    }

    /// Admits a caller by what this core knows now.
    pub fn admit(&self, credentials: Credentials<'_>) -> Result<Context, Problem> {
        self.conclude(self.identities.identify(&credentials), &credentials)
    }

    /// As [`Access::admit`], but a credential that has just been made through another node works too.
    pub async fn admit_when_known(&self, credentials: Credentials<'_>) -> Result<Context, Problem> {
        let mut caller = self.identities.identify(&credentials);
        if let Err(Rejection::UnknownKey(known)) = &caller {
            self.identities.await_keys(known).await?;
            caller = self.identities.identify(&credentials);
        }
        match caller {
            Err(Rejection::Unknown(_) | Rejection::Starting) => {
                self.core.presence.serving().await?;
                self.freshness.catch_up().await?;
                self.admit(credentials)
            }
            Ok(caller) if self.freshness.check(&caller).is_err() => {
                // If this fails, the refusal below gives the cause.
                let _ = self.freshness.catch_up().await;
                self.admit(credentials)
            }
            known => self.conclude(known, &credentials),
        }
    }

    /// The caller's context in the tenant of this name. Only the operator may name another than their own. `path` says
    /// what the request is about, if the protocol tells.
    pub async fn enter_tenant(&self, context: Context, name: &str, path: Option<&str>) -> Result<Context, Problem> {
        if name == context.tenant_name() {
            return Ok(context);
        }
        if !context.is_operator() {
            let detail = "only the admin token may act in another tenant than its own";
            return Err(forbid(&self.audit, &context, detail.into()));
        }
        let known = self.core.view.state().tenants.named(name).cloned();
        let tenant = match known.filter(|_| self.core.presence.has_started()) {
            Some(tenant) => tenant,
            None => self.tenants().find(&context, name).await?,
        };
        let context =
            Context { caller: Caller { tenant: tenant.id, tenant_name: tenant.name, ..context.caller }, ..context };
        self.audit.visit(&context, path).await?;
        Ok(context)
    }

    /// For the node's own work in a tenant, with every grant there. `part` says who does it.
    pub fn context_for(&self, tenant: TenantId, part: &'static str) -> Context {
        Context::internal(&self.core.view.state(), tenant, part)
    }

    /// Refuses a caller who does not meet `rule`. Each operation checks its own; an adapter calls this to refuse early.
    pub fn permit(&self, context: &Context, rule: Rule<'_>) -> Result<(), Problem> {
        let Context { caller, origin, .. } = context;
        self.identities.check_valid(caller).map_err(|problem| self.audit.deny(Some(caller), *origin, problem))?;
        self.freshness.check(caller)?;
        rule.objection(context).map_or(Ok(()), |detail| Err(forbid(&self.audit, context, detail)))
    }

    /// Refuses what an operation on `topic` would refuse first, so that an adapter need not read a body in vain.
    pub async fn authorize(&self, context: &Context, topic: &str, action: Action) -> Result<(), Problem> {
        self.topic_for(context, topic, action).await?;
        if action == Action::Publish { self.quotas.check_slowly(context).await } else { Ok(()) }
    }

    /// For a caller who may publish to `topic`.
    pub fn event_check<'a>(&'a self, context: &'a Context, topic: &'a Topic) -> EventCheck<'a> {
        EventCheck::new(&self.audit, context, topic)
    }

    /// Refuses a caller whose publish grants on `topic` are all limited to some types or sources.
    pub fn permit_any_event(&self, context: &Context, topic: &str) -> Result<(), Problem> {
        if context.may_publish_any_event(topic) {
            return Ok(());
        }
        Err(forbid(&self.audit, context, format!("this needs a publish grant on {:?} without prefixes", shown(topic))))
    }

    /// Refuses to change or delete the audit trail, whoever asks.
    pub fn check_unprotected(&self, context: &Context, topic: &str) -> Result<(), Problem> {
        if topic == AUDIT_TOPIC {
            return Err(forbid(
                &self.audit,
                context,
                "the audit trail is protected; the [audit] settings govern it".into(),
            ));
        }
        Ok(())
    }

    /// `context`, for a change that is made only if the settings of `resource` are then what they are now.
    pub async fn unless_changed(&self, context: &Context, resource: Resource) -> Result<Context, Problem> {
        self.core.presence.serving().await?;
        self.core.control.catch_up().await?;
        let precondition = Precondition::unchanged(&self.core.view.state(), context.tenant(), resource);
        Ok(Context { precondition: Some(precondition.into()), ..context.clone() })
    }

    /// The caller's topic of this name. A name that this core does not know is looked up again after catching up.
    pub async fn topic_for(&self, context: &Context, name: &str, action: Action) -> Result<Rc<Topic>, Problem> {
        self.topic_within(context, name, action, Scope::Topic).await
    }

    /// As [`Access::topic_for`], for an action on a part of the topic.
    pub async fn topic_within(
        &self,
        context: &Context,
        name: &str,
        action: Action,
        scope: Scope<'_>,
    ) -> Result<Rc<Topic>, Problem> {
        let owner = match name {
            AUDIT_TOPIC => SYSTEM_TENANT,
            _ => check_name("topic", name).map(|()| context.tenant())?,
        };
        self.permit(context, Rule::GrantedWithin(action, name, scope))?;
        self.core.presence.serving().await?;
        let find = || self.core.view.state().topics.named(owner, name).cloned();
        if let Some(topic) = find() {
            return Ok(topic);
        }
        self.core.control.catch_up().await?;
        find().ok_or_else(|| Problem::new(Code::NotFound, format!("there is no topic {name:?}")))
    }

    /// The caller's topic of this id, for a producer that has looked its route up. Ids can be guessed, so another
    /// tenant's gets the answer of one that does not exist, and no refusal gives the name.
    pub fn topic_by_id(&self, context: &Context, id: TopicId, action: Action) -> Result<Rc<Topic>, Problem> {
        self.permit(context, Rule::Admitted)?;
        match self.core.view.state().topics.get(id).filter(|topic| topic.tenant == context.tenant()) {
            Some(topic) if context.may(action, &topic.name) => Ok(topic.clone()),
            Some(_) => Err(forbid(&self.audit, context, format!("this needs {} on topic {id}", action.needs()))),
            // This core may not have heard of the topic yet; a new look-up of the route tells that from a deletion.
            None => Err(Problem::new(Code::NotLeader, "this node does not know the topic; look its route up again")),
        }
    }

    /// Ends when the caller's credential is revoked or expires, and says which. A stream must end then.
    pub fn withdrawn(&self, context: &Context) -> impl Future<Output = Problem> + use<> {
        let is_watched = *context.principal() != Principal::Anonymous;
        let watched = is_watched.then(|| (self.siblings.own(), context.caller.clone()));
        async move {
            let Some((access, caller)) = watched else { return pending().await };
            let runtime = &access.core.runtime;
            loop {
                let changed = access.changed.listen();
                if let Err(problem) =
                    access.identities.check_valid(&caller).and_then(|()| access.freshness.check(&caller))
                {
                    return problem;
                }
                match caller.expires_ms.map(|ms| Duration::from_millis(ms.saturating_sub(runtime.wall_ms()))) {
                    Some(left) => runtime.timeout(left.min(CLOCK_INTERVAL), changed).await.unwrap_or_default(),
                    None => changed.await,
                }
            }
        }
    }

    /// The output of `work`, which is dropped if the caller's credential is withdrawn first.
    pub async fn unless_withdrawn<T>(
        &self,
        context: &Context,
        work: impl Future<Output = Result<T, Problem>>,
    ) -> Result<T, Problem> {
        select(pin!(self.withdrawn(context).map(Err)), pin!(work)).await.factor_first().0
    }

    pub fn watch(&self, context: &Context) -> Watch {
        Watch { waiting: RefCell::new(self.withdrawn(context).boxed_local()), found: OnceCell::new() }
    }

    /// Waits until each core of each live node has applied what this core has. A node that does not answer is passed over.
    pub async fn spread(&self) {
        let (index, nodes) = (self.core.view.state().applied_index, self.core.view.state().live_nodes());
        let tell = |node| self.core.peers.call_within(Address { node, core: FIRST_CORE }, Apply(index), SPREAD_LIMIT);
        join_all(nodes.into_iter().map(tell)).await;
    }

    pub fn report(&self, out: &mut Report) {
        self.audit.report(out);
        self.quotas.report(out);
        if self.core.address.core == FIRST_CORE {
            self.identities.report(out);
        }
    }

    fn conclude(&self, caller: Result<Caller, Rejection>, credentials: &Credentials<'_>) -> Result<Context, Problem> {
        let origin = Origin { address: credentials.address, operation: credentials.operation };
        let detail = match caller {
            Ok(caller) => {
                self.freshness.check(&caller)?;
                return Ok(Context { caller, origin, trace: credentials.trace(), precondition: None });
            }
            Err(Rejection::Starting) => return Err(Problem::unavailable("the node is still starting")),
            Err(Rejection::UnknownKey(_)) => "the JWT is not valid: no key of its issuer has signed it".into(),
            Err(Rejection::Unknown(detail) | Rejection::Wrong(detail)) => detail,
        };
        Err(self.audit.deny(None, origin, Problem::new(Code::Unauthenticated, detail)))
    }

    fn notice_tenants(&self) {
        let revision = self.core.view.state().tenants.revision();
        if self.revision.replace(revision) != revision {
            self.quotas.forget_deleted_tenants();
            self.changed.notify();
        }
    }
}

/// [`Access::withdrawn`] for a stream, which looks at it again and again.
pub struct Watch {
    waiting: RefCell<LocalBoxFuture<'static, Problem>>,
    found: OnceCell<Problem>,
}

impl Watch {
    pub fn check(&self, task: &mut task::Context<'_>) -> Result<(), Problem> {
        if self.found.get().is_none()
            && let Poll::Ready(problem) = self.waiting.borrow_mut().poll_unpin(task)
        {
            self.found.get_or_init(|| problem);
        }
        self.found.get().cloned().map_or(Ok(()), Err)
    }
}
