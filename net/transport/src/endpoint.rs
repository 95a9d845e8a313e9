//! The owner's handle to an endpoint. Once it is gone, the driver ends with the last connection.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use bytes::Bytes;
use quinn_proto::{ClientConfig, EndpointConfig, Incoming, ServerConfig};

use crate::link::watch;
use crate::socket::Socket;
use crate::table::Table;
use crate::{Connection, Driver, Host, lock};

/// What becomes of a caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    Accept,
    /// Accept it only once it has proved its address.
    Validate,
    Refuse,
}

pub struct Endpoint(Arc<Mutex<Table>>);

impl Endpoint {
    /// Nothing happens until the driver runs.
    pub fn new<H: Host>(
        host: H,
        config: EndpointConfig,
        server: Option<ServerConfig>,
    ) -> io::Result<(Endpoint, Driver<H>)> {
        let socket = Socket::new(&host.socket())?;
        let quic = quinn_proto::Endpoint::new(Arc::new(config), server.map(Arc::new), !socket.may_fragment(), None);
        let table = Arc::new(Mutex::new(Table::new(quic)));
        Ok((Endpoint(table.clone()), Driver::new(host, socket, table)))
    }

    /// Starts a handshake; see [`Connection::established`].
    pub fn connect(&self, config: ClientConfig, remote: SocketAddr, name: &str) -> io::Result<Connection> {
        let mut table = lock(&self.0);
        if !table.is_owned {
            return Err(io::Error::other("the endpoint's runtime has stopped"));
        }
        let started = table.quic.connect(Instant::now(), config, remote, name).map_err(io::Error::other)?;
        Ok(table.insert(started))
    }

    /// Waits for a caller, and does with it what `admit` then says. Gives its connection if the handshake has begun.
    pub async fn accept(&self, admit: impl Fn() -> Admission) -> Option<Connection> {
        let caller = self.until(|table| table.callers.pop_front()).await;
        answer(&mut lock(&self.0), caller, admit())
    }

    /// Refuses those who wait, and answers no new caller.
    pub fn stop_listening(&self) {
        let mut table = lock(&self.0);
        table.quic.set_server_config(None);
        while let Some(caller) = table.callers.pop_front() {
            answer(&mut table, caller, Admission::Refuse);
        }
    }

    /// Closes every connection, and ends when they have had the time to tell their other ends.
    pub async fn close(&self, code: u32, reason: &[u8]) {
        let reason = Bytes::copy_from_slice(reason);
        lock(&self.0).links().for_each(|link| lock(link).close(code.into(), reason.clone()));
        self.until(|table| table.links().next().is_none().then_some(())).await;
    }

    async fn until<T>(&self, look: impl FnMut(&mut Table) -> Option<T>) -> T {
        watch(&self.0, |it| &mut it.watchers, look).await
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.stop_listening();
        let mut table = lock(&self.0);
        table.is_owned = false;
        lock(&table.agenda).wake_driver();
    }
}

fn answer(table: &mut Table, caller: Incoming, admission: Admission) -> Option<Connection> {
    let mut contents = Vec::new();
    let response = match admission {
        Admission::Refuse => table.quic.refuse(caller, &mut contents),
        Admission::Validate if !caller.remote_address_validated() => match table.quic.retry(caller, &mut contents) {
            Ok(retry) => retry,
            Err(error) => table.quic.refuse(error.into_incoming(), &mut contents),
        },
        _ => match table.quic.accept(caller, Instant::now(), &mut contents, None) {
            Ok(accepted) => return Some(table.insert(accepted)),
            Err(error) => error.response?,
        },
    };
    table.respond(response, contents);
    None
}
