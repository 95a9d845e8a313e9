//! The client's threads. Each has a runtime, a socket and connections of its own, so that they share no lock.

use tokio::runtime::{Builder, Handle, Runtime};
use weirline_client::Client;

use crate::connection::Connection;

/// The threads beside the calling one. They end when this is dropped, which must not happen in a task.
pub struct Threads(Vec<Runtime>);

impl Threads {
    pub fn start(count: u16) -> std::io::Result<Threads> {
        let start = |_| Builder::new_multi_thread().worker_threads(1).enable_all().build();
        (1..count).map(start).collect::<Result<_, _>>().map(Threads)
    }

    /// One for the calling thread, and one for each of these.
    pub async fn connect(&self, connection: &Connection) -> anyhow::Result<Workers> {
        let mut workers = Vec::new();
        for handle in [Handle::current()].into_iter().chain(self.0.iter().map(|runtime| runtime.handle().clone())) {
            let connection = connection.clone();
            let client = handle.spawn(async move { connection.connect().await }).await??;
            workers.push((handle, client));
        }
        Ok(Workers(workers))
    }
}

/// Producers and consumers are dealt to the threads in turn, by their numbers.
pub struct Workers(Vec<(Handle, Client)>);

impl Workers {
    pub fn handle(&self, number: usize) -> &Handle {
        &self.0[number % self.0.len()].0
    }

    /// Runs `make` on that thread, so that the tasks which it starts stay there.
    pub async fn make<T: Send + 'static, F>(&self, number: usize, make: impl FnOnce(Client) -> F) -> anyhow::Result<T>
    where
        F: Future<Output = anyhow::Result<T>> + Send + 'static,
    {
        let (handle, client) = &self.0[number % self.0.len()];
        handle.spawn(make(client.clone())).await?
    }
}
