//! Named contexts: a cluster's servers with the credentials for them, in one file that only its owner can read.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File};
use std::io::{Read, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
const FILE_BYTES: u64 = 1 << 20;

/// What a context holds, or the flags give.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    pub servers: Vec<String>,
    pub token: Option<String>,
    pub token_file: Option<PathBuf>,
    pub tenant: Option<String>,
    pub ca: Option<PathBuf>,
    pub client_cert: Option<PathBuf>,
    pub client_key: Option<PathBuf>,
    pub mtu: Option<u16>,
}

impl Profile {
    /// This, with what it lacks taken from `base`. A credential of any kind replaces all of those in `base`.
    pub fn over(self, base: &Profile) -> Profile {
        let has_credential = self.token.is_some() || self.token_file.is_some() || self.client_cert.is_some();
        Profile {
            servers: if self.servers.is_empty() { &base.servers } else { &self.servers }.clone(),
            tenant: self.tenant.clone().or(base.tenant.clone()),
            ca: self.ca.clone().or(base.ca.clone()),
            mtu: self.mtu.or(base.mtu),
            ..if has_credential { self } else { base.clone() }
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Contexts {
    version: u32,
    /// The one that commands use unless they are told otherwise.
    pub current: Option<String>,
    pub contexts: BTreeMap<String, Profile>,
}

/// `None` for an account without a home.
pub fn path() -> Option<PathBuf> {
    let folder = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    Some(folder("XDG_CONFIG_HOME").or_else(|| Some(folder("HOME")?.join(".config")))?.join("weirline/contexts.toml"))
}

impl Contexts {
    pub fn load() -> anyhow::Result<Contexts> {
        let Some(path) = path().filter(|path| path.exists()) else { return Ok(Contexts::default()) };
        Contexts::read(&path).with_context(|| format!("cannot use the contexts in {}", path.display()))
    }

    fn read(path: &Path) -> anyhow::Result<Contexts> {
        let (file, mut text) = (File::open(path)?, String::new());
        let is_private = file.metadata()?.permissions().mode() & 0o077 == 0;
        ensure!(is_private, "others have access to the file, which may hold tokens; run chmod 600 on it");
        ensure!(file.take(FILE_BYTES + 1).read_to_string(&mut text)? as u64 <= FILE_BYTES, "it is over 1 MiB");
        // The parser's own message would quote the line, and so perhaps a token.
        let unreadable = |error: toml::de::Error| {
            let line = text[..error.span().map_or(0, |span| span.start)].matches('\n').count() + 1;
            anyhow!("line {line} is not valid")
        };
        let version = text.parse::<toml::Table>().map_err(unreadable)?.get("version").and_then(toml::Value::as_integer);
        ensure!(version <= Some(VERSION.into()), "a newer weirline wrote the file; upgrade this one");
        toml::from_str(&text).map_err(unreadable)
    }

    pub fn named(&self, name: &str) -> anyhow::Result<&Profile> {
        self.contexts.get(name).with_context(|| format!("there is no context {name:?}; see `weirline context list`"))
    }

    /// Changes the file under a lock, and replaces it in one step.
    pub fn edit<T>(change: impl FnOnce(&mut Contexts) -> anyhow::Result<T>) -> anyhow::Result<T> {
        let path = path().context("set HOME or XDG_CONFIG_HOME, below which contexts are kept")?;
        let (folder, failed) = (path.with_file_name(""), || format!("cannot write {}", path.display()));
        DirBuilder::new().recursive(true).mode(0o700).create(&folder).with_context(failed)?;
        let lock = File::open(&folder).with_context(failed)?;
        lock.lock().with_context(failed)?;
        let mut contexts = Contexts::load()?;
        let outcome = change(&mut contexts)?;
        let text = toml::to_string(&Contexts { version: VERSION, ..contexts })?;
        // It is made with mode 600.
        let mut file = tempfile::NamedTempFile::new_in(&folder).with_context(failed)?;
        file.write_all(text.as_bytes()).and_then(|()| file.as_file().sync_all()).with_context(failed)?;
        file.persist(&path).with_context(failed)?;
        Ok(outcome)
    }
}
