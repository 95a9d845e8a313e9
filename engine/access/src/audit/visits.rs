//! The operator within a tenant. No such request is served before the audit trail has it, or one just like it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use weirline_record::TenantId;

use crate::Context;

/// One record stands for the like requests that reach a core within this time. Otherwise a console that is left open
/// would push the changes out of the trail.
const PERIOD: Duration = Duration::from_secs(600);
/// At the limit a core forgets them all, and so records more.
const REMEMBERED: usize = 1024;
const PATH_CHARACTERS: usize = 1024;

/// Requests are alike if these are equal.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Visit {
    tenant: TenantId,
    host: Option<IpAddr>,
    operation: &'static str,
    pub path: Option<String>,
}

impl Visit {
    pub fn of(context: &Context, path: Option<&str>) -> Visit {
        Visit {
            tenant: context.tenant(),
            host: context.origin.address.map(|address| address.ip()),
            operation: context.origin.operation,
            path: path.map(|path| path.chars().take(PATH_CHARACTERS).collect()),
        }
    }
}

/// When each was last recorded.
#[derive(Default)]
pub(super) struct Visits(RefCell<BTreeMap<Visit, Duration>>);

impl Visits {
    pub fn is_due(&self, visit: &Visit, now: Duration) -> bool {
        self.0.borrow().get(visit).is_none_or(|&then| now >= then + PERIOD)
    }

    pub fn note(&self, visit: Visit, now: Duration) {
        let mut recorded = self.0.borrow_mut();
        if recorded.len() >= REMEMBERED {
            recorded.clear();
        }
        recorded.insert(visit, now);
    }
}
