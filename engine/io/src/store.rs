//! The real object store: a directory or S3, through `object_store`, on threads of its own.
//!
//! Its futures only wait for those threads, so a core or any other executor can poll them. The threads start with the
//! first operation.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use futures_channel::oneshot;
use futures_util::future::{Either, select};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::local::LocalFileSystem;
use object_store::path::Path as Key;
use object_store::{ClientConfigKey, GetOptions, GetRange, PutOptions, RetryConfig};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;
use url::Url;
use weirline_archive::{Listing, ObjectStore, StoreFuture};

use crate::cpus;

const THREADS: usize = 2;
/// Each holds its bytes, also while a file system hangs.
const WRITES_AT_ONCE: usize = 8;
const OTHERS_AT_ONCE: usize = 64;
/// For one request, which may carry a whole run.
const REQUEST_LIMIT: &str = "100s";
/// Callers try again, and say meanwhile what is wrong.
const RETRIES: usize = 3;
const RETRY_LIMIT: Duration = Duration::from_secs(10);

static SIDE: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
    // A new thread inherits the pin of the core that made it.
    let unpin = || {
        let _ = cpus::allowed_cpus().and_then(|all| cpus::pin_thread(&all));
    };
    Builder::new_multi_thread()
        .worker_threads(THREADS)
        .thread_name("weirline-store")
        .on_thread_start(unpin)
        .enable_all()
        .build()
});

#[derive(Clone)]
pub struct RealStore {
    objects: Arc<dyn object_store::ObjectStore>,
    prefix: Key,
    directory: Option<Arc<Path>>,
    writes: Arc<Semaphore>,
    others: Arc<Semaphore>,
}

fn invalid(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, cause.to_string())
}

fn bucket(name: &str, options: &BTreeMap<String, String>) -> io::Result<impl object_store::ObjectStore + use<>> {
    let retry = RetryConfig { max_retries: RETRIES, retry_timeout: RETRY_LIMIT, ..RetryConfig::default() };
    let mut builder = AmazonS3Builder::from_env()
        .with_retry(retry)
        .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), REQUEST_LIMIT);
    for (option, value) in options {
        let key = option.parse().map_err(|_| invalid(format!("S3 has no option {option:?}")))?;
        builder = builder.with_config(key, value);
    }
    let endpoints = [AmazonS3ConfigKey::S3Endpoint, AmazonS3ConfigKey::Endpoint];
    if let Some(endpoint) = endpoints.iter().find_map(|key| builder.get_config_value(key)) {
        match Url::parse(&endpoint).as_ref().map(Url::scheme) {
            Ok("https") => {}
            // Whoever names such an endpoint has chosen it.
            Ok("http") => builder = builder.with_allow_http(true),
            _ => return Err(invalid(format!("the endpoint {endpoint:?} is not an http:// or https:// URL"))),
        }
    }
    builder.with_bucket_name(name).build().map_err(invalid)
}

impl RealStore {
    /// `url` is `file:///directory` or `s3://bucket/prefix`. S3 takes the `AWS_` variables, and over them `options`, by
    /// the names that `object_store` has for them. The store itself is not touched yet.
    pub fn open(url: &str, options: &BTreeMap<String, String>) -> io::Result<RealStore> {
        let unknown = || invalid("it is neither file:///directory nor s3://bucket/prefix");
        let url = Url::parse(url).map_err(|_| unknown())?;
        let has_more = url.query().or(url.fragment()).is_some() || url.port().is_some() || !url.username().is_empty();
        let prefix = Key::from_url_path(url.path()).map_err(invalid)?;
        let (objects, directory): (Arc<dyn object_store::ObjectStore>, _) = match (url.scheme(), url.host_str()) {
            ("file", None) if !has_more => {
                if let Some(option) = options.keys().next() {
                    return Err(invalid(format!("a directory has no option {option:?}")));
                }
                let directory = url.to_file_path().map_err(|()| unknown())?;
                (Arc::new(LocalFileSystem::new().with_fsync(true)), Some(Arc::<Path>::from(directory)))
            }
            ("s3", Some(name)) if !has_more => (Arc::new(bucket(name, options)?), None),
            _ => return Err(unknown()),
        };
        let (writes, others) = (Arc::new(Semaphore::new(WRITES_AT_ONCE)), Arc::new(Semaphore::new(OTHERS_AT_ONCE)));
        Ok(RealStore { objects, prefix, directory, writes, others })
    }

    fn key(&self, name: &str) -> io::Result<Key> {
        Key::parse(format!("{}/{name}", self.prefix)).map_err(invalid)
    }

    /// The directory and the file of `name`, if this store is a directory. No name leads out of it.
    fn file(&self, name: &str) -> io::Result<Option<(Arc<Path>, PathBuf)>> {
        let name = Key::parse(name).map_err(invalid)?;
        Ok(self.directory.clone().map(|directory| (directory.clone(), directory.join(name.to_string()))))
    }

    /// Runs `operation` on the side, when it has one of `turns`.
    fn run<T: Send + 'static>(
        &self,
        turns: &Arc<Semaphore>,
        operation: impl Future<Output = io::Result<T>> + Send + 'static,
    ) -> StoreFuture<T> {
        let (turns, can_stop, (mut sender, receiver)) = (turns.clone(), self.directory.is_none(), oneshot::channel());
        let task = async move {
            let Some(_turn) = unless(sender.cancellation(), turns.acquire()).await else { return };
            // A call to a file system cannot be stopped, so it keeps its turn until it ends.
            let outcome = if can_stop { unless(sender.cancellation(), operation).await } else { Some(operation.await) };
            if let Some(outcome) = outcome {
                let _ = sender.send(outcome);
            }
        };
        Box::pin(async move {
            SIDE.as_ref().map_err(|error| io::Error::other(error.to_string()))?.spawn(task);
            receiver.await.map_err(|_| io::Error::other("a call to the object store panicked"))?
        })
    }
}

async fn unless<T>(stopped: impl Future<Output = ()>, work: impl Future<Output = T>) -> Option<T> {
    match select(pin!(stopped), pin!(work)).await {
        Either::Left(_) => None,
        Either::Right((output, _)) => Some(output),
    }
}

async fn blocking<T: Send + 'static>(call: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(call).await.map_err(io::Error::other)?
}

fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

/// Makes it and its missing parents, durably and for the owner alone.
fn make_directory(path: &Path) -> io::Result<()> {
    let Some(parent) = path.parent().filter(|_| !path.is_dir()) else { return Ok(()) };
    make_directory(parent)?;
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if !path.is_dir() => Err(at(path)(error)),
        _ => File::open(parent).and_then(|parent| parent.sync_all()).map_err(at(parent)),
    }
}

/// `object_store` would hide what interrupted writes have left.
fn list_directory(path: &Path) -> io::Result<Listing> {
    let mut listing = Listing::default();
    let entries = match fs::read_dir(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(listing),
        other => other?,
    };
    for entry in entries {
        let entry = entry?;
        let Ok(name) = entry.file_name().into_string() else { continue };
        match fs::metadata(entry.path()) {
            Ok(found) if found.is_dir() => listing.folders.push(name),
            Ok(_) if name.contains('#') => listing.unfinished.push(name),
            Ok(found) => listing.objects.push((name, found.len())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    Ok(listing)
}

/// Also removes the folders that it leaves empty.
fn remove_file(directory: &Path, file: &Path) -> io::Result<()> {
    fs::remove_file(file).map_err(at(file))?;
    let _ = file.ancestors().skip(1).take_while(|folder| *folder != directory).try_for_each(fs::remove_dir);
    Ok(())
}

impl ObjectStore for RealStore {
    fn put(&self, name: &str, bytes: Bytes) -> StoreFuture<()> {
        let (objects, key, file) = (self.objects.clone(), self.key(name), self.file(name));
        self.run(&self.writes, async move {
            let (key, file) = (key?, file?.map(|(_, file)| file));
            if let Some(folder) = file.as_deref().and_then(Path::parent).map(Path::to_owned) {
                blocking(move || make_directory(&folder)).await?;
            }
            objects.put_opts(&key, bytes.into(), PutOptions::default()).await?;
            let Some(file) = file else { return Ok(()) };
            blocking(move || fs::set_permissions(&file, Permissions::from_mode(0o600)).map_err(at(&file))).await
        })
    }

    fn get(&self, name: &str, range: Option<Range<u64>>) -> StoreFuture<Bytes> {
        let (objects, key) = (self.objects.clone(), self.key(name));
        self.run(&self.others, async move {
            let (key, options) = (key?, GetOptions { range: range.map(GetRange::Bounded), ..GetOptions::default() });
            let found = objects.get_opts(&key, options).await?;
            Ok(found.bytes().await?)
        })
    }

    fn list(&self, folder: &str) -> StoreFuture<Listing> {
        let (objects, key, file) = (self.objects.clone(), self.key(folder), self.file(folder));
        self.run(&self.others, async move {
            let (key, file) = (key?, file?);
            let mut listing = match file {
                Some((_, path)) => blocking(move || list_directory(&path).map_err(at(&path))).await?,
                None => {
                    let found = objects.list_with_delimiter(Some(&key)).await?;
                    let name = |key: &Key| key.filename().unwrap_or_default().to_owned();
                    Listing {
                        objects: found.objects.iter().map(|object| (name(&object.location), object.size)).collect(),
                        folders: found.common_prefixes.iter().map(name).collect(),
                        unfinished: Vec::new(),
                    }
                }
            };
            listing.objects.sort();
            listing.folders.sort();
            listing.unfinished.sort();
            Ok(listing)
        })
    }

    fn delete(&self, name: &str) -> StoreFuture<()> {
        let (objects, key, file) = (self.objects.clone(), self.key(name), self.file(name));
        self.run(&self.others, async move {
            let (key, file) = (key?, file?);
            let outcome = match file {
                Some((directory, file)) => blocking(move || remove_file(&directory, &file)).await,
                None => object_store::ObjectStoreExt::delete(&*objects, &key).await.map_err(io::Error::from),
            };
            outcome.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
        })
    }
}
