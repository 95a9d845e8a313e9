//! SIGINT and SIGTERM for the streaming commands: the first asks for a clean stop, and the second ends the process.

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use weirline_node::StopRequests;

use crate::output;

pub struct Interrupt(watch::Receiver<bool>);

impl Interrupt {
    /// Takes over both signals. Needs a tokio runtime.
    pub fn watch() -> anyhow::Result<Interrupt> {
        let mut interrupt = signal(SignalKind::interrupt()).context("cannot handle SIGINT")?;
        let mut terminate = signal(SignalKind::terminate()).context("cannot handle SIGTERM")?;
        let (sender, receiver) = watch::channel(false);
        tokio::spawn(async move {
            let mut requests = StopRequests::default();
            loop {
                let kind = tokio::select! {
                    _ = interrupt.recv() => SignalKind::interrupt(),
                    _ = terminate.recv() => SignalKind::terminate(),
                };
                if requests.is_new(kind.as_raw_value()) && sender.send_replace(true) {
                    output::note("error: interrupted again; what was in flight is unconfirmed");
                    std::process::exit(1);
                }
            }
        });
        Ok(Interrupt(receiver))
    }

    pub fn has_come(&self) -> bool {
        *self.0.borrow()
    }

    /// Resolves once a signal has come, and at once from then on.
    pub async fn wait(&mut self) {
        let _ = self.0.wait_for(|&interrupted| interrupted).await;
    }
}
