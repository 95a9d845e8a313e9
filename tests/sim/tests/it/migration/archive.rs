//! The data that release 0.1.0 wrote, and what that release then served from it.
//!
//! `tests/system/upgrade/fixture.py` made the archive, and says what is in it.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use flate2::read::GzDecoder;
use serde_json::{Map, Value, json};
use weirline_control::State;
use weirline_sim::World;
use weirline_sim::world::DATA_DIR;
use weirline_store::Buffer;

use crate::delivery::client::{Client, events, ranges};

type Files = BTreeMap<PathBuf, Vec<u8>>;

/// Every subscriber that has events left.
const READERS: [(&str, Option<&str>); 6] = [
    ("holes", None),
    ("letters", None),
    ("fan", Some("a")),
    ("fan", Some("b")),
    ("some", Some("odd")),
    ("moved", None),
];
const WITH_LETTERS: [&str; 2] = ["letters", "fan"];

static FILES: LazyLock<Files> = LazyLock::new(|| unpack(GzDecoder::new(&include_bytes!("format-1.tar.gz")[..])));

pub fn unpack(archive: impl Read) -> Files {
    let read = |mut entry: tar::Entry<'_, _>| {
        let mut content = Vec::new();
        entry.read_to_end(&mut content).unwrap();
        (entry.path().unwrap().into_owned(), content)
    };
    tar::Archive::new(archive).entries().unwrap().map(|entry| read(entry.unwrap())).collect()
}

#[derive(Clone, Copy)]
pub struct Written {
    folder: &'static str,
    pub nodes: u32,
}

/// Node 3 lacks the second half of the history, and node 2 has most of it only in checkpoints.
pub const KILLED: Written = Written { folder: "killed", nodes: 3 };
/// It began with the restore of a backup.
pub const STOPPED: Written = Written { folder: "stopped", nodes: 1 };

impl Written {
    pub fn file(self, name: &str) -> &'static [u8] {
        &FILES[&Path::new(self.folder).join(name)]
    }

    /// A world whose nodes are down, with these data directories.
    pub fn world(self, seed: u64) -> World {
        let world = World::builder(seed).nodes(self.nodes).cores(2).build();
        for node in world.nodes() {
            let (disk, home) = (node.disk().handle(), Path::new(self.folder).join(format!("node-{}", node.id())));
            world.finish(world.spawn(async move {
                for (path, content) in FILES.iter() {
                    let Ok(path) = path.strip_prefix(&home).map(|rest| Path::new(DATA_DIR).join(rest)) else {
                        continue;
                    };
                    disk.create_directory(path.parent().unwrap()).await.unwrap();
                    let file = disk.create(&path).await.unwrap();
                    assert!(file.write_synced(0, vec![Buffer::padded(content).freeze()]).await.is_ok());
                    disk.sync_directory(path.parent().unwrap()).await.unwrap();
                }
            }));
        }
        world
    }

    /// Reads the dead letters, consumes what is left, replays and consumes the letters, and finds what the release found.
    #[track_caller]
    pub fn assert_whole(self, world: &World, when: &str) {
        let client = |name, subscriber| Client {
            world,
            node: 1,
            core: 0,
            topic: "t",
            name,
            subscriber,
            work: Default::default(),
        };
        let drain = |(name, subscriber): &(&'static str, Option<&'static str>)| {
            (format!("{name}/{}", subscriber.unwrap_or_default()), drain(client(name, *subscriber)))
        };
        let expired = client("holes", None).view().expired;
        let letters = Map::from_iter(WITH_LETTERS.map(|name| (name.to_owned(), letters(client(name, None)))));
        let left = Map::from_iter(READERS.iter().map(drain));
        WITH_LETTERS.into_iter().for_each(|name| _ = client(name, None).replay(json!({})));
        let replayed = Map::from_iter(READERS.iter().filter(|(name, _)| WITH_LETTERS.contains(name)).map(drain));

        let found = json!({"expired": expired, "letters": letters, "left": left, "replayed": replayed});
        let wanted: Value = serde_json::from_slice(self.file("findings.json")).unwrap();
        for (part, wanted) in wanted.as_object().unwrap() {
            assert_eq!(&found[part], wanted, "{part}, {when}");
        }
        let repeat = world
            .call(1, 0, async |broker, context| broker.publisher().publish(&context, "t", events(1..2, "odd")).await);
        assert!(repeat.unwrap()[0].duplicate, "{when}");
    }
}

/// `None` while the node is down.
pub fn with_state<T>(world: &World, node: u32, look: impl FnOnce(&State) -> T) -> Option<T> {
    Some(look(&world.node(node).broker(0)?.inspect().metadata()))
}

fn letters(client: Client<'_>) -> Value {
    let mut letters = client.dead_letters();
    letters.sort_by_key(|letter| (letter.subscriber.clone(), letter.partition, letter.offset));
    let fields = ["subscriber", "partition", "offset", "attempts", "reason", "time", "event"];
    let kept = |letter: Value| Value::from_iter(fields.map(|field| (field, letter[field].clone())));
    letters.into_iter().map(|letter| kept(json!(letter))).collect()
}

/// Acks all that comes until a pull has waited in vain, and gives each event's id with its attempt.
fn drain(mut client: Client<'_>) -> Value {
    let mut found = Map::new();
    loop {
        match client.try_pull(100, 200) {
            Ok(deliveries) if deliveries.runs.is_empty() => return found.into(),
            Ok(deliveries) => {
                for run in &deliveries.runs {
                    found.extend(run.events.iter().map(|event| (event.id().to_owned(), json!(run.range.attempt))));
                }
                client.ack(&ranges(&deliveries));
            }
            Err(problem) => client = client.at(problem.redirect.as_ref().unwrap_or_else(|| panic!("{problem}")).node.0),
        }
    }
}
