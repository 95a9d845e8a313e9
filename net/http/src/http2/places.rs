//! Bounds a core's open requests beyond the first of each connection, and shares them among the tenants.
//!
//! The tenants have twice `http.connections` places together, and each may hold no more than are still free. So one
//! alone gets `http.connections`, and several that want more tend to equal parts, with one such part left for a newcomer.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use http::header::{AUTHORIZATION, X_CONTENT_TYPE_OPTIONS};
use http::request::Parts;
use http::{HeaderMap, HeaderValue};
use weirline_record::TenantId;

use crate::answer::Answer;
use crate::application::Application;
use crate::client::{Client, TENANT_HEADER};
use crate::fault::{Fault, Kind};
use crate::route::{self, Access, Content};

/// Each but a tenant has `http.connections` places of its own.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Holder {
    /// Requests on connections that were never admitted.
    Strangers,
    /// Requests on other connections whose caller is not yet known, or that need none.
    Unnamed,
    /// Everybody, on a node without authentication.
    Operator,
    Tenant(TenantId),
}

#[derive(Default)]
struct Counts {
    held: BTreeMap<Holder, usize>,
    of_tenants: usize,
}

#[derive(Default)]
pub(crate) struct ExtraRequests(Rc<RefCell<Counts>>);

/// A place among the [`ExtraRequests`], until this is dropped.
pub(super) struct Place(Rc<RefCell<Counts>>, Holder);

impl ExtraRequests {
    fn enter(&self, holder: Holder, limit: usize) -> Result<Place, Fault> {
        let (mut counts, is_tenant) = (self.0.borrow_mut(), matches!(holder, Holder::Tenant(_)));
        let own = counts.held.get(&holder).copied().unwrap_or(0);
        if own >= if is_tenant { limit.saturating_mul(2).saturating_sub(counts.of_tenants) } else { limit } {
            let detail = format!("the caller's share of {own} requests beside each connection's first is used up");
            return Err(Fault::new(Kind::Overloaded, detail + " (http.connections)"));
        }
        counts.held.insert(holder, own + 1);
        counts.of_tenants += usize::from(is_tenant);
        Ok(Place(self.0.clone(), holder))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let (mut counts, holder) = (self.0.borrow_mut(), self.1);
        counts.of_tenants -= usize::from(matches!(holder, Holder::Tenant(_)));
        if let Some(left @ 1..) = counts.held.remove(&holder).map(|held| held - 1) {
            counts.held.insert(holder, left);
        }
    }
}

/// The headers that say who calls.
type Naming = [Option<HeaderValue>; 2];

/// Finds the places for one connection's requests.
pub(super) struct Usher {
    pub application: Rc<Application>,
    pub client: Rc<Client>,
    /// The last caller, which saves admitting each of its requests twice. A proxy may carry several.
    last: RefCell<Option<(Naming, Holder)>>,
}

fn naming(headers: &HeaderMap) -> Naming {
    // An empty tenant header names none, and two that are not empty are refused.
    let tenant = headers.get_all(TENANT_HEADER).into_iter().find(|name| !name.is_empty());
    [headers.get(AUTHORIZATION).cloned(), tenant.cloned()]
}

impl Usher {
    pub(super) fn new(application: &Rc<Application>, client: &Rc<Client>) -> Rc<Usher> {
        Rc::new(Usher { application: application.clone(), client: client.clone(), last: RefCell::default() })
    }

    fn enter(&self, holder: Holder) -> Result<Place, Fault> {
        self.application.extra_requests.enter(holder, self.application.settings.connections)
    }

    /// A place to hold at once, which [`Usher::settle`] may have to exchange.
    pub(super) fn hold(&self, headers: &HeaderMap) -> Result<Place, Fault> {
        let unknown = if self.client.is_stranger() { Holder::Strangers } else { Holder::Unnamed };
        let known = self.last.borrow().as_ref().filter(|last| last.0 == naming(headers)).map(|last| last.1);
        self.enter(known.unwrap_or(unknown))
    }

    /// Finds out who calls, if that is not known, and gives a place of theirs.
    pub(super) async fn settle(&self, place: Place, head: &Parts) -> Result<Place, Box<Answer>> {
        let route = route::find(&head.method, head.uri.path()).ok().filter(|route| route.access != Access::Public);
        let (Holder::Strangers | Holder::Unnamed, Some(route)) = (place.1, route) else { return Ok(place) };
        let Application { broker, tally, .. } = &*self.application;
        let admitted = self.client.admit(broker, head, route.operation).await;
        let admitted = admitted.map_err(Fault::from).and_then(|context| {
            let holder = context.payer().map_or(Holder::Operator, Holder::Tenant);
            self.last.replace(Some((naming(&head.headers), holder)));
            self.enter(holder)
        });
        admitted.map_err(|fault| {
            let fault = if matches!(route.request, Content::Events) { fault.rejected_unless_stated() } else { fault };
            let mut answer = fault.into_answer();
            answer.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
            tally.count(route.operation, answer.status());
            Box::new(answer)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tenants_that_want_more_come_to_equal_parts_and_leave_one_free() {
        let places = ExtraRequests::default();
        let take = |tenant| places.enter(Holder::Tenant(TenantId(tenant)), 60).ok();
        let mut held = [1, 2].map(|tenant| std::iter::from_fn(|| take(tenant)).collect::<Vec<_>>());
        assert_eq!(held.each_ref().map(Vec::len), [60, 30]);
        for _ in 0..60 {
            for (held, tenant) in held.iter_mut().zip(1..) {
                held.pop();
                held.extend(std::iter::from_fn(|| take(tenant)));
            }
        }
        assert!(held.iter().all(|held| (39..=41).contains(&held.len())) && take(3).is_some());
        drop(held);
        assert!(places.0.borrow().held.is_empty());
    }
}
