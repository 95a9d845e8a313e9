//! One core's accept loop, its connection limit, and the drain at shutdown.

use std::cell::Cell;
use std::rc::Rc;

use weirline_io::{Shutdown, Strangers, TcpListener, spawn, timeout};

use crate::application::Application;
use crate::connection;
use crate::settings::duration;

/// Connections over the limit that are being told so. Any more are closed without a word.
const REFUSALS: usize = 64;

#[derive(Default)]
struct Census {
    served: Cell<usize>,
    refused: Cell<usize>,
    /// Triggered when the last connection ends after shutdown.
    drained: Shutdown,
    /// Triggered when the drain has taken too long.
    abandoned: Shutdown,
}

impl Census {
    fn count(&self, served: bool) -> &Cell<usize> {
        if served { &self.served } else { &self.refused }
    }

    fn open(&self) -> usize {
        self.served.get() + self.refused.get()
    }
}

pub(crate) async fn run(application: Rc<Application>, listener: TcpListener) {
    let (census, strangers) = (Rc::new(Census::default()), Strangers::default());
    while let Some((tcp, address)) = application.shutdown.until(listener.accept()).await {
        let served = census.served.get() < application.settings.connections || strangers.evict_oldest();
        if !served && census.refused.get() >= REFUSALS {
            continue;
        }
        census.count(served).update(|count| count + 1);
        let evicted = Shutdown::new();
        let stranger =
            (served && application.broker.access().authenticates()).then(|| strangers.enter(evicted.clone()));
        let (application, census) = (application.clone(), census.clone());
        spawn(async move {
            if served {
                census.abandoned.until(evicted.until(connection::serve(&application, tcp, address, stranger))).await;
            } else {
                application.shutdown.until(connection::refuse(&application, tcp)).await;
            }
            census.count(served).update(|count| count - 1);
            if application.shutdown.is_triggered() && census.open() == 0 {
                census.drained.trigger();
            }
        });
    }
    drop(listener);
    if census.open() > 0 && timeout(duration(application.settings.drain_ms), census.drained.wait()).await.is_none() {
        tracing::warn!(connections = census.open(), "closing HTTP connections that outlasted http.drain_ms");
        census.abandoned.trigger();
        census.drained.wait().await;
    }
}
