//! A core's partitions: the replicas that it hosts, and appending to and reading any partition of the cluster.
//!
//! An event goes from a [`Writer`] to the [`Appender`] of its partition's leader, into the log of one of the
//! [`Replicas`], and out through a [`Reader`].

#![forbid(unsafe_code)]

mod append;
mod compaction;
mod copy;
mod correlation;
mod dedup;
mod follower;
mod growth;
mod history;
mod host;
mod intake;
mod inventory;
mod journals;
mod leadership;
mod led;
mod letter_retention;
mod machine;
mod metrics;
mod needs;
mod notes;
pub mod piece;
mod producers;
mod queue;
mod read;
mod repair;
mod replicas;
mod retention;
mod room;
pub mod schedule;
mod scrub;
mod serve;
mod space;
mod tally;
mod tiering;
mod times;
mod writer;

use std::rc::Rc;
use std::time::Duration;

use weirline_archive::ObjectStore;
use weirline_core::{Core, Report, StartError};

pub use self::append::{Accepted, Append, Appended, Appender};
#[cfg(feature = "planted-faults")]
pub use self::compaction::planted as planted_in_compaction;
pub use self::compaction::{KeyEvent, lacking_runs, latest_of_key, recode_key_page};
pub use self::copy::Copier;
pub use self::correlation::{Flows, Found, Ids, Located, Matches, Place};
use self::correlation::{IndexKeeper, Indexes, Subject};
pub use self::dedup::Dedup;
use self::dedup::{WindowLimits, Windows};
pub use self::follower::Follower;
pub use self::growth::other_home;
#[cfg(feature = "planted-faults")]
pub use self::growth::planted as planted_in_growth;
pub use self::host::Host;
pub use self::intake::Intake;
pub use self::inventory::inventory;
pub use self::leadership::successor;
pub use self::led::LedLog;
pub use self::notes::Notes;
pub use self::producers::{HIGHEST_REQUEST_NUMBER, kafka_sequence, new_kafka_producer, sparse_sequence};
pub use self::read::{Chunk, LogState, Reader, StoredBatch};
pub use self::replicas::Replicas;
pub use self::room::{Holder, Room, name_holders};
pub use self::tally::Commit;
use self::tiering::Archive;
#[cfg(feature = "planted-faults")]
pub use self::tiering::planted as planted_in_tiering;
pub use self::tiering::{archive_problems, kept_bytes};
pub use self::writer::Writer;

/// Each is explained with the setting of that name in the node's file.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub producers: usize,
    pub dedup_events: usize,
    pub internal_dedup_events: usize,
    pub dedup_memory_bytes: usize,
    pub scrub_bytes_per_s: usize,
    pub journal_bytes: u64,
    pub compaction_keys: usize,
    pub compaction_rest_ms: u64,
    pub archive_cache_bytes: usize,
    pub archive_claim_ms: u64,
    pub site: weirline_control::Site,
    pub id_index_events_per_s: u64,
    pub detailed_metrics: bool,
    pub trace_index: bool,
    pub trace_memory_bytes: usize,
    pub trace_file_entries: usize,
}

/// The handles of one core's partitions, and their start and end.
pub struct Partitions {
    pub replicas: Rc<Replicas>,
    pub host: Rc<Host>,
    pub appender: Rc<Appender>,
    pub writer: Rc<Writer>,
    pub reader: Rc<Reader>,
    pub copier: Rc<Copier>,
    pub flows: Rc<Flows>,
    pub ids: Rc<Ids>,
    /// The cursor groups among the replicas.
    pub cursors: Rc<weirline_cursor_groups::Host>,
    core: Rc<Core>,
    settings: Settings,
    windows: Rc<Windows>,
    index_keepers: [Rc<IndexKeeper>; 2],
}

impl Partitions {
    pub fn new(core: &Rc<Core>, settings: Settings, store: Option<Rc<dyn ObjectStore>>) -> Rc<Partitions> {
        let limits = WindowLimits {
            recent_ids: settings.dedup_events,
            memory_bytes: settings.dedup_memory_bytes,
            reserve_bytes: core.settings.raft.reserve_bytes,
        };
        let (windows, indexes) = (
            Windows::new(core.disk.clone(), limits),
            [Subject::Flow, Subject::Id].map(|subject| Indexes::new(&settings, subject)),
        );
        let archive = Archive::new(core, store, &settings);
        let (replicas, reader, writer) = (Replicas::new(core, archive), Reader::new(core), Writer::new(core));
        let cursors = weirline_cursor_groups::Host::new(core);
        serve::register(core, &replicas);
        inventory::register(core, &replicas);
        dedup::register(core, &replicas);
        compaction::register(core, &replicas);
        let appender = Appender::new(core, &replicas, settings.detailed_metrics);
        schedule::register(&appender);
        Rc::new(Partitions {
            host: Host::new(core, settings, &replicas, &reader, (&windows, &indexes, &cursors)),
            appender,
            copier: Copier::new(core, &replicas),
            flows: Flows::new(core, &replicas, &indexes[0]),
            ids: Ids::new(core, &replicas, &indexes[1]),
            index_keepers: indexes.each_ref().map(|indexes| IndexKeeper::new(core, &replicas, indexes)),
            core: core.clone(),
            cursors,
            replicas,
            writer,
            reader,
            settings,
            windows,
        })
    }

    /// Opens this core's replicas, and from then on follows the control state. The core must have caught up with it.
    pub async fn start(&self, has_old_journals: bool) -> Result<(), StartError> {
        let (core, replicas) = (&self.core, &self.replicas);
        let found = self.host.take_stock().await?;
        leadership::start(core, replicas);
        self.host.start(found, has_old_journals).await;
        growth::start(core, replicas);
        retention::start(core, replicas);
        tiering::start(replicas);
        compaction::start(core, replicas, self.settings);
        self.index_keepers.iter().for_each(IndexKeeper::start);
        dedup::start(core, replicas, &self.windows);
        scrub::start(core, replicas, self.settings.scrub_bytes_per_s);
        space::start(core, replicas);
        Ok(())
    }

    /// Passes on every leadership that can be passed on, and waits up to `limit` for the successors.
    pub async fn hand_over(&self, limit: Duration) {
        leadership::hand_over(&self.core, &self.replicas, limit).await;
    }

    /// Closes every replica cleanly. None is opened afterwards, because the node is leaving.
    pub async fn close(&self) {
        self.host.idle().await;
        futures_util::future::join_all(self.index_keepers.iter().map(|keeper| keeper.close())).await;
        self.host.close().await;
    }

    pub fn report(&self, out: &mut Report) {
        self.appender.report(out);
        self.host.journals.report(out);
        metrics::report(&self.core, &self.replicas, out);
        tiering::report(&self.replicas, out);
        compaction::report(&self.replicas, out);

        self.index_keepers.iter().for_each(|keeper| keeper.report(out));
        dedup::report(&self.core, &self.replicas, &self.windows, out);
    }
}
