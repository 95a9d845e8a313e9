//! Connections to PostgreSQL, made as libpq makes them, and which of its errors pass.

mod account;
mod certificate;
mod hosts;
mod parameters;
mod tls;

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_postgres::config::{ChannelBinding, SslMode, SslNegotiation};
use tokio_postgres::error::SqlState;
use tokio_postgres::tls::{MakeTlsConnect, TlsConnect};
use tokio_postgres::{Client, Config, NoTls};

use self::hosts::{Address, Host, Sockets};
use self::parameters::Parameters;
use self::tls::{Mode, Tls};
use crate::{Note, Trouble};

const CONNECT_LIMIT_S: u64 = 10;
/// SQLSTATE classes: connection, transaction state, rollback, resources, a lock or object in use, shutdown, I/O.
const PASSING_CLASSES: [&str; 7] = ["08", "25", "40", "53", "55", "57", "58"];
/// The protocol's SSLRequest: its length, and its code.
const TLS_REQUEST: u64 = (8 << 32) | (1234 << 16) | 5679;
const IS_WRITABLE: &str = "current_setting('transaction_read_only') = 'off'";

pub struct Database {
    parameters: Parameters,
    config: Config,
    hosts: Vec<Host>,
    is_shuffled: bool,
    /// A condition that the session must meet, from `target_session_attrs`.
    wanted: Option<&'static str>,
    limit: Duration,
    sockets: Sockets,
    tls: Tls,
    note: Note,
}

/// Why an address gave no session, which decides what is tried next.
enum Failure {
    /// The next address is.
    Absent(Trouble),
    /// In a mode that has a choice, this address is again, with TLS if it was without or the reverse.
    Rejected(Trouble),
    Final(Trouble),
}

impl Database {
    pub fn new(text: &str, authorities: Option<&Path>, note: Note) -> anyhow::Result<Database> {
        let parameters = Parameters::gather(text)?;
        let user = parameters.get("user").map_or_else(account::own_name, |user| Ok(user.to_owned()))?;
        let name = parameters.get("application_name").or(parameters.get("fallback_application_name"));
        let bindings = [
            ("prefer", ChannelBinding::Prefer),
            ("disable", ChannelBinding::Disable),
            ("require", ChannelBinding::Require),
        ];
        let mut config = Config::new();
        config
            .dbname(parameters.get("dbname").unwrap_or(&user))
            .user(&user)
            .application_name(name.unwrap_or("weirline relay"))
            .channel_binding(parameters.choice("channel_binding", &bindings)?)
            .ssl_mode(SslMode::Disable);
        if let Some(options) = parameters.get("options") {
            config.options(options);
        }
        // The relay writes, so a choice that leads to a standby is of no use.
        let sessions = [("any", None), ("read-write", Some(IS_WRITABLE)), ("primary", Some("NOT pg_is_in_recovery()"))];
        let limit_s = parameters.number::<i64>("connect_timeout")?.filter(|&seconds| seconds > 0);
        Ok(Database {
            config,
            hosts: Host::all(&parameters)?,
            is_shuffled: parameters.choice("load_balance_hosts", &[("disable", false), ("random", true)])?,
            wanted: parameters.choice("target_session_attrs", &sessions)?,
            limit: Duration::from_secs(limit_s.map_or(CONNECT_LIMIT_S, |seconds| seconds.unsigned_abs().max(2))),
            sockets: Sockets::new(&parameters)?,
            tls: Tls::new(&parameters, authorities)?,
            parameters,
            note,
        })
    }

    /// Files are read anew each time, so that a password or a certificate can be replaced while the relay runs.
    pub async fn connect(&self) -> Result<Client, Trouble> {
        let mut hosts = self.hosts.clone();
        if self.is_shuffled {
            fastrand::shuffle(&mut hosts);
        }
        let mut causes = Vec::new();
        for host in &hosts {
            let place = format!("{}:{}", host.known_as(), host.port);
            let addresses = host.addresses().await.inspect_err(|error| causes.push(format!("{place}: {error:#}")));
            for address in addresses.unwrap_or_default() {
                match tokio::time::timeout(self.limit, self.session(host, &address)).await {
                    Ok(Ok(client)) => return Ok(client),
                    Ok(Err(Failure::Rejected(trouble) | Failure::Final(trouble))) => return Err(trouble),
                    Ok(Err(Failure::Absent(cause))) => {
                        causes.push(format!("{place}: {:#}", anyhow::Error::from(cause)))
                    }
                    Err(_) => causes.push(format!("{place}: no answer in {} s", self.limit.as_secs())),
                }
            }
        }
        Err(Trouble::Passing(anyhow!("cannot reach the database: {}", causes.join("; "))))
    }

    async fn session(&self, host: &Host, address: &Address) -> Result<Client, Failure> {
        let mut config = self.config.clone();
        match self.password(host) {
            Ok(password) => drop(password.map(|password| config.password(password))),
            Err(error) => (self.note)(&format!("warning: {error}")),
        }
        let client = match address {
            Address::Tcp(address) => self.over_tcp(host, *address, &config).await,
            Address::Unix(path) => start(&config, self.sockets.unix(path).await.map_err(absent)?, NoTls).await,
        }?;
        if let Some(wanted) = &self.wanted {
            let found = client.query_typed(&format!("SELECT WHERE {wanted}"), &[]).await;
            if found.map_err(|error| Failure::Absent(error.into()))?.is_empty() {
                return Err(absent(anyhow!("it is not what target_session_attrs asks for")));
            }
        }
        Ok(client)
    }

    fn password(&self, host: &Host) -> anyhow::Result<Option<String>> {
        if let Some(password) = self.parameters.get("password") {
            return Ok(Some(password.to_owned()));
        }
        let [name, user] = [self.config.get_dbname(), self.config.get_user()].map(Option::unwrap_or_default);
        let file = self.parameters.file("passfile", ".pgpass");
        account::password_in(&file, [&host.known_as(), &host.port.to_string(), name, user])
    }

    async fn over_tcp(&self, host: &Host, address: SocketAddr, config: &Config) -> Result<Client, Failure> {
        let attempt = async |with_tls: bool| {
            let mut stream = self.sockets.tcp(address).await.map_err(absent)?;
            if !with_tls {
                return start(config, stream, NoTls).await;
            }
            match self.tls.is_direct || offers_tls(&mut stream).await.map_err(absent)? {
                true => self.encrypted(host, stream, config).await,
                false if self.tls.mode < Mode::Require => start(config, stream, NoTls).await.map_err(Failure::for_good),
                false => {
                    Err(Failure::Final(Trouble::Lasting(anyhow!("the database has no TLS, which sslmode requires"))))
                }
            }
        };
        let with_tls = self.tls.mode >= Mode::Prefer;
        match attempt(with_tls).await {
            Err(Failure::Rejected(first)) if matches!(self.tls.mode, Mode::Allow | Mode::Prefer) => {
                attempt(!with_tls).await.map_err(|second| second.after(first))
            }
            outcome => outcome,
        }
    }

    async fn encrypted(&self, host: &Host, stream: TcpStream, config: &Config) -> Result<Client, Failure> {
        let mut maker = self.tls.connector(host).map_err(|error| Failure::Rejected(Trouble::Lasting(error)))?;
        let Ok(connector) = MakeTlsConnect::<TcpStream>::make_tls_connect(&mut maker, &host.known_as());
        // The server has agreed already, so the driver goes straight to the handshake.
        start(config.clone().ssl_mode(SslMode::Require).ssl_negotiation(SslNegotiation::Direct), stream, connector)
            .await
    }
}

async fn offers_tls(stream: &mut TcpStream) -> anyhow::Result<bool> {
    stream.write_u64(TLS_REQUEST).await?;
    match stream.read_u8().await.context("it closed the connection")? {
        b'S' => Ok(true),
        b'N' => Ok(false),
        _ => Err(anyhow!("it does not answer as PostgreSQL does")),
    }
}

async fn start<S, T>(config: &Config, stream: S, tls: T) -> Result<Client, Failure>
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    T: TlsConnect<S, Stream: Send + 'static>,
{
    let (client, connection) = config.connect_raw(stream, tls).await?;
    // Its errors reach the client's next call.
    tokio::spawn(connection);
    Ok(client)
}

fn absent(error: anyhow::Error) -> Failure {
    Failure::Absent(Trouble::Passing(error))
}

impl Failure {
    fn for_good(self) -> Failure {
        match self {
            Failure::Rejected(trouble) => Failure::Final(trouble),
            other => other,
        }
    }

    /// Both causes are told. If the first may pass, so may the whole.
    fn after(self, first: Trouble) -> Failure {
        let (Failure::Rejected(second) | Failure::Final(second)) = self else { return self };
        let is_lasting = matches!((&first, &second), (Trouble::Lasting(_), Trouble::Lasting(_)));
        let [first, second] = [first, second].map(|trouble| format!("{:#}", anyhow::Error::from(trouble)));
        let both = if first == second { anyhow!(first) } else { anyhow!("{first}; and then {second}") };
        Failure::Final(if is_lasting { Trouble::Lasting(both) } else { Trouble::Passing(both) })
    }
}

impl From<tokio_postgres::Error> for Failure {
    fn from(error: tokio_postgres::Error) -> Failure {
        let broken = std::error::Error::source(&error).and_then(|cause| cause.downcast_ref::<std::io::Error>());
        let is_about_tls = broken.and_then(|broken| broken.get_ref()).is_some_and(|cause| cause.is::<rustls::Error>());
        let class = match error.code() {
            Some(&SqlState::CANNOT_CONNECT_NOW) => Failure::Absent,
            Some(code) if code.code().starts_with("28") => Failure::Rejected,
            None if is_about_tls => Failure::Rejected,
            None if broken.is_some() || error.is_closed() => Failure::Absent,
            _ => Failure::Final,
        };
        class(error.into())
    }
}

impl From<tokio_postgres::Error> for Trouble {
    fn from(error: tokio_postgres::Error) -> Trouble {
        let Some(refusal) = error.as_db_error() else {
            return Trouble::Passing(anyhow!(error).context("cannot reach the database"));
        };
        let hint = refusal.hint().map(|hint| format!(" ({hint})")).unwrap_or_default();
        let error = anyhow!("the database says: {}{hint}", refusal.message());
        match PASSING_CLASSES.iter().any(|class| refusal.code().code().starts_with(class)) {
            true => Trouble::Passing(error),
            false => Trouble::Lasting(error),
        }
    }
}
