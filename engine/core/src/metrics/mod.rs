//! What the parts count in. Each core has plain cells of its own, so the data path takes no lock.

mod report;

use std::cell::{Cell, RefCell};
use std::time::Duration;

use weirline_control::State;
use weirline_record::TenantId;
use weirline_replica::Latencies;

pub use self::report::{Family, Report};

#[derive(Default)]
pub struct Counter(Cell<u64>);

impl Counter {
    /// Gives the new total.
    pub fn add(&self, amount: u64) -> u64 {
        self.0.update(|total| total + amount);
        self.0.get()
    }

    pub fn get(&self) -> u64 {
        self.0.get()
    }
}

/// One core's durations of one kind.
#[derive(Default)]
pub struct Histogram(RefCell<Latencies>);

impl Histogram {
    pub fn observe(&self, duration: Duration) {
        self.observe_times(duration, 1);
    }

    pub fn observe_times(&self, duration: Duration, times: u64) {
        self.0.borrow_mut().observe(duration, times);
    }

    pub fn get(&self) -> Latencies {
        *self.0.borrow()
    }
}

/// The value of the label `tenant`.
pub fn tenant_name(state: &State, tenant: TenantId) -> String {
    state.tenants.get(tenant).map_or("(system)", |tenant| &tenant.name).to_owned()
}
