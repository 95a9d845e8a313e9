//! The servers that the parameters name, and sockets to them.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpStream, UnixStream};

use super::account;
use super::parameters::Parameters;

/// A server that vanishes without a word is given up after about this long.
const SILENCE_LIMIT: Duration = Duration::from_secs(30);
/// Where the distributions' builds of PostgreSQL put their socket, and where its own build does.
const SOCKET_FOLDERS: [&str; 2] = ["/var/run/postgresql", "/tmp"];

#[derive(Clone)]
pub struct Host {
    /// A name, an address, a socket's folder, or empty.
    pub name: String,
    /// In place of looking the name up.
    address: Option<IpAddr>,
    pub port: u16,
}

pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl Host {
    pub fn all(parameters: &Parameters) -> anyhow::Result<Vec<Host>> {
        let [names, addresses, ports] = ["host", "hostaddr", "port"].map(|key| parameters.list(key));
        let count = names.len().max(addresses.len()).max(1);
        let fits = |list: &[&str]| list.is_empty() || list.len() == count;
        ensure!(fits(&names) && fits(&addresses), "host and hostaddr must list as many servers as each other");
        ensure!(ports.len() == 1 || fits(&ports), "give one port, or one for each host");
        let host = |index: usize| {
            let address = addresses.get(index).filter(|address| !address.is_empty()).map(|address| address.parse());
            let port = ports.get(index).or(ports.first()).filter(|port| !port.is_empty());
            Ok(Host {
                name: names.get(index).copied().unwrap_or_default().to_owned(),
                address: address.transpose().context("hostaddr must be an IP address")?,
                port: port.map_or(Ok(5432), |port| port.trim().parse()).context("port must be from 1 to 65535")?,
            })
        };
        (0..count).map(host).collect()
    }

    /// As the password file and a certificate name it.
    pub fn known_as(&self) -> String {
        match (&*self.name, self.address) {
            ("", Some(address)) => address.to_string(),
            (name, _) if name.is_empty() || name == SOCKET_FOLDERS[0] => "localhost".to_owned(),
            (name, _) => name.to_owned(),
        }
    }

    pub async fn addresses(&self) -> anyhow::Result<Vec<Address>> {
        let socket = |folder: &str| Path::new(folder).join(format!(".s.PGSQL.{}", self.port));
        Ok(match (self.address, &*self.name) {
            (Some(address), _) => vec![Address::Tcp((address, self.port).into())],
            // Anyone can make a socket in /tmp, so it counts only where there is no folder for the purpose.
            (None, "") => {
                vec![Address::Unix(socket(SOCKET_FOLDERS[usize::from(!Path::new(SOCKET_FOLDERS[0]).exists())]))]
            }
            (None, folder) if folder.starts_with('/') => vec![Address::Unix(socket(folder))],
            // Linux's abstract names begin with a zero byte.
            (None, name) if name.starts_with('@') => vec![Address::Unix(socket(&name.replacen('@', "\0", 1)))],
            (None, name) => tokio::net::lookup_host((name, self.port)).await?.map(Address::Tcp).collect(),
        })
    }
}

pub struct Sockets {
    keepalive: Option<TcpKeepalive>,
    user_timeout: Duration,
    /// The user as whom a server behind a Unix socket must run.
    peer: Option<String>,
}

impl Sockets {
    pub fn new(parameters: &Parameters) -> anyhow::Result<Sockets> {
        let positive = |key| anyhow::Ok(parameters.number::<u32>(key)?.filter(|&number| number > 0));
        let seconds = |key| anyhow::Ok(positive(key)?.map(|seconds| Duration::from_secs(seconds.into())));
        let mut keepalive = TcpKeepalive::new()
            .with_time(seconds("keepalives_idle")?.unwrap_or(SILENCE_LIMIT / 3))
            .with_interval(seconds("keepalives_interval")?.unwrap_or(SILENCE_LIMIT / 6));
        if let Some(count) = positive("keepalives_count")?.or(positive("keepalives_retries")?) {
            keepalive = keepalive.with_retries(count);
        }
        Ok(Sockets {
            keepalive: (parameters.number::<u32>("keepalives")? != Some(0)).then_some(keepalive),
            user_timeout: positive("tcp_user_timeout")?.map_or(SILENCE_LIMIT, |ms| Duration::from_millis(ms.into())),
            peer: parameters.get("requirepeer").map(str::to_owned),
        })
    }

    pub async fn tcp(&self, address: SocketAddr) -> anyhow::Result<TcpStream> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let socket = SockRef::from(&stream);
        socket.set_tcp_user_timeout(Some(self.user_timeout))?;
        self.keepalive.iter().try_for_each(|keepalive| socket.set_tcp_keepalive(keepalive))?;
        Ok(stream)
    }

    pub async fn unix(&self, path: &Path) -> anyhow::Result<UnixStream> {
        let stream = UnixStream::connect(path).await.with_context(|| path.display().to_string())?;
        if let Some(wanted) = &self.peer {
            let found = account::name_of(stream.peer_cred()?.uid())?;
            ensure!(found == *wanted, "the server runs as {found:?}, and requirepeer asks for {wanted:?}");
        }
        Ok(stream)
    }
}
