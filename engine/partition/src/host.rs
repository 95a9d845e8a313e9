//! Opens and deletes this core's replicas as the control state assigns them.
//!
//! A replica lives in `partitions/<topic id>-<partition>-<incarnation>` of one of the data directories. The name has
//! no core in it, so the number of cores can change between restarts.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use futures_util::{StreamExt, stream};
use weirline_control::TopicKind;
use weirline_core::{Core, FIRST_CORE, StartError};
use weirline_record::{PartitionId, TopicId};
use weirline_replica::{GroupId, GroupSpec, Machine, OpenError, ReplicaId};
use weirline_runtime::Signal;
use weirline_store::{Log, OldJournals};

use crate::correlation::{self, Index, Indexes};
use crate::dedup::{self, Window, Windows};
use crate::journals::Journals;
use crate::machine::{CursorMachine, PartitionMachine};
use crate::needs::KnownNeeds;
use crate::repair::{self, Repairs};
use crate::replicas::{Held, Replica, Replicas};
use crate::{Reader, Settings, space};

pub(crate) const OPENED_AT_ONCE: usize = 16;
/// The logs of delivery give their space back a segment at a time.
const INTERNAL_SEGMENT_BYTES: u64 = 8 << 20;

fn folder(data_dir: &Path) -> PathBuf {
    data_dir.join("partitions")
}

fn directory_name(group: GroupId, incarnation: u32) -> String {
    format!("{}-{}-{incarnation}", group.topic, group.partition)
}

fn parse_directory_name(name: &str) -> Option<(GroupId, u32)> {
    let (topic, rest) = name.split_once('-')?;
    let (partition, incarnation) = rest.split_once('-')?;
    let group = GroupId { topic: TopicId(topic.parse().ok()?), partition: PartitionId(partition.parse().ok()?) };
    Some((group, incarnation.parse().ok()?))
}

pub struct Host {
    core: Rc<Core>,
    settings: Settings,
    replicas: Rc<Replicas>,
    reader: Rc<Reader>,
    windows: Rc<Windows>,
    /// Of flows, and of ids.
    indexes: [Rc<Indexes>; 2],
    pub(crate) journals: Journals,
    /// The partitions whose placement has changed since the replicas were last brought in line with it.
    placed: RefCell<BTreeSet<GroupId>>,
    cursors: Rc<weirline_cursor_groups::Host>,
    /// Set while replicas are opened or deleted, so that closing waits for it.
    busy: Cell<bool>,
    idle: Signal,
}

impl Host {
    pub(crate) fn new(
        core: &Rc<Core>,
        settings: Settings,
        replicas: &Rc<Replicas>,
        reader: &Rc<Reader>,
        (windows, indexes, cursors): (&Rc<Windows>, &[Rc<Indexes>; 2], &Rc<weirline_cursor_groups::Host>),
    ) -> Rc<Host> {
        Rc::new(Host {
            core: core.clone(),
            settings,
            replicas: replicas.clone(),
            reader: reader.clone(),
            windows: windows.clone(),
            indexes: indexes.clone(),
            journals: Journals::new(core, settings.journal_bytes),
            cursors: cursors.clone(),
            placed: RefCell::default(),
            busy: Cell::default(),
            idle: Signal::default(),
        })
    }

    /// The directory of every replica that this node stores.
    async fn stored(&self) -> Result<Vec<(GroupId, u32, PathBuf)>, StartError> {
        let mut stored = Vec::new();
        for folder in self.core.settings.data_dirs.iter().map(|data_dir| folder(data_dir)) {
            self.core.disk.create_directory(&folder).await.map_err(|error| StartError::storage(&folder, error))?;
            for entry in self.core.disk.list(&folder).await.map_err(|error| StartError::storage(&folder, error))? {
                if let Some((group, incarnation)) = parse_directory_name(&entry.name) {
                    stored.push((group, incarnation, folder.join(entry.name)));
                }
            }
        }
        Ok(stored)
    }

    pub async fn any_stored(&self) -> Result<bool, StartError> {
        Ok(!self.stored().await?.is_empty())
    }

    /// The journals that a crash has left. It must be asked before any core starts.
    pub async fn old_journals(&self) -> Result<OldJournals, StartError> {
        let data_dirs = &self.core.settings.data_dirs;
        OldJournals::list(&*self.core.disk, data_dirs).await.map_err(|error| StartError::storage(&data_dirs[0], error))
    }

    /// Deletes those that every replica has replayed, once all cores have started. The next start looks at the others.
    pub async fn remove_replayed(&self, journals: OldJournals) -> Result<(), StartError> {
        if !journals.is_empty() {
            let logs = Vec::from_iter(self.stored().await?.into_iter().map(|(.., directory)| directory));
            if let Err(error) = journals.remove_unneeded(&*self.core.disk, &logs).await {
                tracing::warn!("cannot delete the old journals, until the next start: {error}");
            }
        }
        Ok(())
    }

    /// Deletes the stored replicas that have retired, and gives the directories of the others.
    pub(crate) async fn take_stock(&self) -> Result<BTreeSet<PathBuf>, StartError> {
        let mut found = BTreeSet::new();
        for (group, incarnation, directory) in self.stored().await? {
            // The next topic would get that id, and with it these events. Only core 0 is never behind another core.
            if self.core.address.core == FIRST_CORE && group.topic > self.core.view.state().topics.last_id() {
                let cause = "it belongs to a topic that the metadata has never had; move it out of the data directory";
                return Err(StartError::storage(&directory, cause));
            }
            if !self.core.view.state().topics.has_retired(group, incarnation) {
                found.insert(directory);
            } else if self.core.address.core != FIRST_CORE {
                continue;
            } else if self.has_no_filled_replica(group) {
                // The node has lost its first directory, and with it the right to use this one.
                tracing::error!(
                    "{} may be the last copy of {}, and is kept; `weirline log dump --events` reads it",
                    directory.display(),
                    self.core.leaders.name_of(group)
                );
            } else {
                self.remove(&directory).await;
            }
        }
        Ok(found)
    }

    fn has_no_filled_replica(&self, group: GroupId) -> bool {
        self.core.view.state().topics.partition(group).is_some_and(|it| it.holders().all(|held| !held.filled))
    }

    /// Opens this core's replicas, and from then on follows the control state.
    pub(crate) async fn start(self: &Rc<Self>, found: BTreeSet<PathBuf>, has_old_journals: bool) {
        self.placed.replace(self.core.view.state().topics.all().flat_map(|topic| topic.groups()).collect());
        self.core.view.on_change(self, |host, change| host.placed.borrow_mut().extend(change.placed));
        let own = |group: &GroupId| self.plan(*group, Some(&found)).map(|(spec, _)| spec.directory);
        let crashed = Vec::from_iter(self.placed.borrow().iter().filter(|_| has_old_journals).filter_map(own));
        self.busy_with(self.journals.start(&crashed, self.reconcile(Some(&found)))).await;
        self.core.runtime.spawn(self.clone().follow_placement());
    }

    async fn follow_placement(self: Rc<Self>) {
        let (runtime, mut repairs) = (&self.core.runtime, Repairs::default());
        let mut repair_at = runtime.now() + repair::INTERVAL;
        while !self.core.presence.is_leaving() {
            let placed = self.core.view.placed.until(|| !self.placed.borrow().is_empty());
            if runtime.timeout(repair_at.saturating_sub(runtime.now()), placed).await.is_some() {
                self.busy_with(self.reconcile(None)).await;
            }
            if runtime.now() >= repair_at {
                self.busy_with(repairs.take_turn(&self, &self.replicas, &self.reader)).await;
                repair_at = runtime.now() + repair::INTERVAL;
            }
        }
    }

    /// Ends when no replica is being opened or deleted.
    pub(crate) async fn idle(&self) {
        self.idle.until(|| !self.busy.get()).await;
    }

    async fn busy_with(&self, work: impl Future<Output = ()>) {
        self.busy.set(true);
        work.await;
        self.busy.set(false);
        self.idle.notify();
    }

    pub(crate) async fn close(&self) {
        let replicas = self.replicas.all_open();
        self.replicas.held.take();
        replicas.iter().for_each(|replica| replica.machine.window.close());
        stream::iter(replicas)
            .for_each_concurrent(OPENED_AT_ONCE, |replica| async move { replica.group.close().await })
            .await;
        self.journals.close().await;
    }

    /// Deletes and opens the replicas of the partitions in `placed`.
    /// `found` is what was on disk when the node started, given in the first round alone.
    async fn reconcile(&self, found: Option<&BTreeSet<PathBuf>>) {
        if self.core.presence.is_leaving() {
            return;
        }
        let placed = self.placed.take();
        let is_retired =
            |group: &GroupId, held: &mut Held| self.core.view.state().topics.has_retired(*group, held.id.incarnation);
        let retire = |&group: &GroupId| self.replicas.held.borrow_mut().extract_if(group..=group, is_retired).next();
        let retired: Vec<(GroupId, Held)> = placed.iter().filter_map(retire).collect();
        let delete = |(_, held): (GroupId, Held)| async move {
            if let Ok(replica) = &held.replica {
                replica.close().await;
            }
            self.remove(&held.directory).await;
        };
        stream::iter(retired).for_each_concurrent(OPENED_AT_ONCE, delete).await;

        let missing: Vec<GroupId> = {
            let (state, held) = (self.core.view.state(), self.replicas.held.borrow());
            let groups = placed.into_iter().filter(|group| !held.contains_key(group));
            groups.filter(|&group| state.address_of(group, self.core.address.node) == Some(self.core.address)).collect()
        };
        stream::iter(missing).for_each_concurrent(OPENED_AT_ONCE, |group| self.open(group, found)).await;
    }

    async fn remove(&self, directory: &Path) {
        correlation::remove_all(&*self.core.disk, directory).await;
        dedup::remove_all(&*self.core.disk, directory).await;
        crate::compaction::remove_all(&*self.core.disk, directory).await;
        match Log::remove(&*self.core.disk, directory).await {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
                tracing::warn!("cannot delete {}, until the next start: {error}", directory.display());
            }
            _ => {}
        }
    }

    pub(crate) async fn open(&self, group: GroupId, found: Option<&BTreeSet<PathBuf>>) {
        let Some((mut spec, begun)) = self.plan(group, found) else { return };
        if self.core.settings.data_dirs.len() > 1 && !found.is_some_and(|found| found.contains(&spec.directory)) {
            self.choose_directory(&mut spec, begun).await;
        }
        if self.core.presence.is_leaving() {
            return;
        }
        let (id, directory): (ReplicaId, PathBuf) = (spec.replica, spec.directory.clone());
        let (window, index) = (Window::new(self.windows.clone(), group), self.indexes.clone().map(Index::new));
        let kind = self.core.view.state().topics.get(group.topic).map(|topic| topic.kind);
        let cursors = (kind == Some(TopicKind::Cursors)).then(|| self.cursors.machine(group));
        let mut settings = self.settings;
        if let Some(TopicKind::Scheduled { .. }) = kind {
            settings.producers = crate::schedule::remembered_producers(settings.producers);
        }
        let machine = Rc::new(PartitionMachine::new(&self.replicas, settings, group, window, index));
        let applier: Rc<dyn Machine> = match &cursors {
            Some(cursors) => Rc::new(CursorMachine { cursors: cursors.clone(), partition: machine.clone() }),
            None => machine.clone(),
        };
        // An empty log under the old id would vote as if it had never promised anything, or give out offset 0 again.
        let opened = if begun && found.is_some() && !Log::exists(&*self.core.disk, &directory).await.unwrap_or(true) {
            Err((format!("its log is missing from {}", directory.display()), true))
        } else {
            let is_damage =
                |error: &OpenError| matches!(error, OpenError::Store(weirline_store::OpenError::Damaged(_)));
            self.core.group_manager.open(spec, applier).await.map_err(|error| (error.to_string(), is_damage(&error)))
        };
        let is_lost = matches!(opened, Err((_, true)));
        let mut opened = opened.map_err(|(cause, _)| cause);
        if let Ok(group) = &opened {
            let log_end = group.next_offset();
            if let Err(error) = machine.window.load(&directory, log_end).await {
                group.close().await;
                opened = Err(format!("its dedup index in {} cannot be opened: {error}", directory.display()));
            }
        }
        let compaction = crate::compaction::Local::new(directory.clone());
        let was_compact = self.core.view.state().topics.get(group.topic).is_some_and(|it| it.settings.was_compact);
        if let Some(group) = opened.as_ref().ok().filter(|_| was_compact)
            && let Err(error) = compaction.load(&self.core, group.next_offset()).await
        {
            group.close().await;
            opened = Err(format!("its key index in {} cannot be opened: {error}", directory.display()));
        }
        if let Err(cause) = &opened
            && !self.replicas.held.borrow().contains_key(&group)
        {
            tracing::error!("cannot open {}: {cause}", self.core.leaders.name_of(group));
        }
        match (&opened, cursors) {
            (Ok(group), Some(cursors)) => cursors.attach(group.clone()),
            (Ok(group), None) if kind.is_some() => {
                machine.index.load(&*self.core.disk, &directory, group).await;
                if let Some(TopicKind::Scheduled { .. }) = kind {
                    machine.ids.keep_up();
                }
                if let Some(TopicKind::Events | TopicKind::Scheduled { .. }) = kind {
                    machine.ids.load(&*self.core.disk, &directory, group).await;
                }
                machine.window.wake_keeper();
            }
            _ => {}
        }
        let replica = opened.map(|opened| {
            let ((limits, letters), needs) = (Default::default(), KnownNeeds::new(group, found.is_some()));
            Rc::new(Replica {
                id: group,
                member: id,
                group: opened,
                machine,
                tiering: Default::default(),
                compaction,
                limits,
                letters,
                needs,
            })
        });
        self.replicas.held.borrow_mut().insert(group, Held { id, directory, replica, is_lost });
        self.replicas.note_change(group);
    }

    /// Puts a replica that was not seen at the start where its log is, or else on a device with room.
    async fn choose_directory(&self, spec: &mut GroupSpec, begun: bool) {
        let name = directory_name(spec.id, spec.replica.incarnation);
        let mut places = Vec::from_iter(self.core.settings.data_dirs.iter().map(|it| folder(it).join(&name)));
        let in_turn = places.iter().position(|place| *place == spec.directory).unwrap_or_default();
        let mut existing = None;
        for (place, directory) in places.iter().enumerate() {
            match Log::exists(&*self.core.disk, directory).await {
                Ok(true) => existing = Some(place),
                Err(_) if begun => existing = existing.or(Some(place)),
                _ => {}
            }
        }
        let place = match existing {
            Some(place) => place,
            None => space::choose_directory(&self.core, in_turn).await,
        };
        (spec.directory, spec.journal) = (places.swap_remove(place), Some(self.journals.of_directory(place)));
    }

    /// How to open this core's replica of `group`, and whether that replica may already have taken part in the group.
    fn plan(&self, group: GroupId, found: Option<&BTreeSet<PathBuf>>) -> Option<(GroupSpec, bool)> {
        let state = self.core.view.state();
        let (topic, partition) = (state.topics.get(group.topic)?, state.topics.partition(group)?);
        let replica = partition.replica_on(self.core.address.node)?;
        if state.address_of(group, self.core.address.node) != Some(self.core.address) {
            return None;
        }
        let name = directory_name(group, replica.id.incarnation);
        let mut places: Vec<PathBuf> =
            self.core.settings.data_dirs.iter().map(|data_dir| folder(data_dir).join(&name)).collect();
        let existing = places.iter().position(|place| found.is_some_and(|found| found.contains(place)));
        // Slots go round the cores first; a core's own replicas then go round the devices.
        let spread =
            (replica.slot / u32::from(self.core.settings.cores)) as usize + usize::from(self.core.address.core.0);
        let (segment_bytes, compact) = match topic.kind {
            TopicKind::Events => (self.core.settings.segment_bytes, false),
            kind => (self.core.settings.segment_bytes.min(INTERNAL_SEGMENT_BYTES), kind == TopicKind::Cursors),
        };
        let place = existing.unwrap_or(spread % places.len());
        let spec = GroupSpec {
            id: group,
            replica: replica.id,
            disk: self.core.disk.clone(),
            directory: places.swap_remove(place),
            journal: Some(self.journals.of_directory(place)),
            segment_bytes: topic
                .partition_bytes()
                .map_or(segment_bytes, |limit| segment_bytes.min((limit / 4).max(1 << 20))),
            bootstrap: partition.founders.contains(&replica.id).then(|| partition.founders.clone()),
            compact,
        };
        Some((spec, replica.begun))
    }
}
