//! The cluster, the place and the process, as the copier is given them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use url::Url;
use weirline_backup::GroupId;
use weirline_backup::copier::{Call, Cluster, Error, Host, Repository};
use weirline_io::RealStore;

use crate::admin::{Admin, status_of};
use crate::{output, values};

const ROOM_LIMIT: Duration = Duration::from_secs(120);
const ROOM_PAUSE: Duration = Duration::from_secs(5);

pub fn finish<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_time().build()?.block_on(work)
}

pub enum Place {
    File(PathBuf),
    Repository(Repository),
}

impl Place {
    /// A directory is known by its existence or by a slash at its end.
    pub fn of(given: &Path) -> anyhow::Result<Place> {
        let name = given.to_string_lossy();
        let url = if name.contains("://") {
            name.to_string()
        } else if given.is_dir() || name.ends_with('/') {
            // A URL would resolve `..` without regard to links.
            let path = given.canonicalize().or_else(|_| std::path::absolute(given))?;
            Url::from_directory_path(path).map_err(|()| anyhow!("{name} cannot be a directory"))?.into()
        } else {
            return Ok(Place::File(given.to_owned()));
        };
        let store = RealStore::open(&url, &BTreeMap::new()).context("the place for backups cannot be used")?;
        Ok(Place::Repository(Repository::new(Rc::new(store), Rc::new(Process), &name)))
    }
}

pub struct Api(pub Admin);

impl Cluster for Api {
    async fn call(&self, call: Call) -> Result<Bytes, Error> {
        let (is_export, is_import) = (matches!(call, Call::Export { .. }), matches!(call, Call::Import(_)));
        let (path, body) = match call {
            Call::Snapshot(id) => (format!("/v1/backup?backup={id}"), None),
            Call::Export { group: GroupId { topic, partition }, offsets, rewrites } => {
                let within = format!("offset={}&until={}&rewrites={rewrites}", offsets.start, offsets.end);
                (format!("/v1/backup/pieces?log={topic}-{partition}&{within}"), None)
            }
            Call::Report(progress) => ("/v1/backup/progress".into(), Some(progress)),
            Call::Begin(snapshot) => ("/v1/restore/begin".into(), Some(snapshot)),
            Call::BeginTopic { snapshot, topic, name } => {
                (format!("/v1/restore/topics/{topic}/begin?as={name}"), Some(snapshot))
            }
            Call::Import(piece) => ("/v1/restore/pieces".into(), Some(piece)),
            Call::Finish(snapshot) => ("/v1/restore/finish".into(), Some(snapshot)),
            Call::FinishTopic { snapshot, topic } => (format!("/v1/restore/finish?topic_id={topic}"), Some(snapshot)),
        };
        let (mut answer, began) = (self.0.transfer(&path, body.as_deref()), Instant::now());
        // A topic may be larger than the disks, and leaves them for the archive as it arrives.
        while is_import && answer.as_ref().is_err_and(|it| status_of(it) == Some(507)) && began.elapsed() < ROOM_LIMIT {
            output::note("a disk is full; waiting for room");
            tokio::time::sleep(ROOM_PAUSE).await;
            answer = self.0.transfer(&path, body.as_deref());
        }
        answer.map(Bytes::from).map_err(|error| match status_of(&error) {
            Some(404 | 412) if is_export => Error::Gone(format!("{error:#}")),
            _ => Error::Failed(format!("{error:#}")),
        })
    }
}

pub struct Process;

/// Its name, and what tells it from a container of the same name, whose process ids mean nothing here.
fn machine() -> String {
    let name = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    let space = fs::read_link("/proc/self/ns/pid").unwrap_or_default();
    let space = space.to_string_lossy().replace(|c: char| !c.is_ascii_digit(), "");
    format!("{}.{space}", name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-' && c != '.', ""))
}

impl Host for Process {
    fn wall_ms(&self) -> u64 {
        values::now_ms()
    }

    /// An object's name must not come twice, so this takes the system's randomness.
    fn random(&self) -> u64 {
        let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
        high ^ low
    }

    fn sleep(&self, duration: Duration) -> LocalBoxFuture<'static, ()> {
        Box::pin(tokio::time::sleep(duration))
    }

    fn name(&self) -> String {
        format!("{}.{}", std::process::id(), machine())
    }

    fn has_ended(&self, name: &str) -> bool {
        let process = name.split_once('.').filter(|(_, its_machine)| *its_machine == machine());
        process.is_some_and(|(id, _)| !Path::new("/proc").join(id).exists())
    }

    fn note(&self, text: &str) {
        output::note(text);
    }
}
