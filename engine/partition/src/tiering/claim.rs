//! Which of several copies of a cluster may change the archive. They have one id, so each would delete the others' runs.
//!
//! The cluster keeps making numbered claims: first in its control state, then as empty objects. A copy that finds one which
//! it has not made has been overtaken, for good. The copy is never the one to get ahead: a node whose directory is not
//! where it was makes no claim until another node has, and one on a machine that has just started gives the original time.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use weirline_control::{Claim, Command, Outcome, Site};
use weirline_core::Core;

use super::cluster_folder;
use super::store::{Failure, Store};
use super::trouble::Trouble;

/// A cluster that runs makes a claim within two intervals.
const WAITED_INTERVALS: u32 = 3;
const LOOKS_AN_INTERVAL_WHILE_WAITING: u32 = 10;

pub(super) struct Claimant {
    core: Rc<Core>,
    store: Rc<Store>,
    site: Site,
    interval: Duration,
    /// When the last listing began, and whether it had a foreign claim.
    looked: Cell<Option<(Duration, bool)>>,
    pub trouble: Trouble,
}

/// What the node that makes claims remembers between its rounds.
#[derive(Default)]
struct Rounds {
    /// When it first saw the store's claims, and the cluster's number then.
    first: Cell<Option<(Duration, u64)>>,
    last_number: Cell<u64>,
}

fn name_of(claim: Claim) -> String {
    format!("{:020}-{:016x}-{:016x}", claim.number, claim.line, claim.random)
}

fn parse(name: &str) -> Option<Claim> {
    let (number, rest) = name.split('#').next()?.split_once('-')?;
    let ((line, random), hex) = (rest.split_once('-')?, |digits| u64::from_str_radix(digits, 16).ok());
    Some(Claim { number: number.parse().ok()?, line: hex(line)?, random: hex(random)? })
}

impl Claimant {
    pub fn new(core: &Rc<Core>, store: &Rc<Store>, site: Site, interval: Duration) -> Rc<Claimant> {
        let (looked, trouble) = Default::default();
        Rc::new(Claimant { core: core.clone(), store: store.clone(), site, interval, looked, trouble })
    }

    pub async fn allow_deleting(&self) -> Result<(), Failure> {
        if self.known_site() != Some(self.site) {
            return Err(Failure::Unclaimed);
        }
        self.look_if_due().await?;
        self.refuse_if_overtaken()
    }

    /// A write harms no other copy, so it does not wait for a store that cannot list.
    pub async fn allow_writing(&self) -> Result<(), Failure> {
        if self.known_site().is_some_and(|site| site != self.site) {
            return Err(Failure::Unclaimed);
        }
        self.core.runtime.timeout(self.interval / 5, self.look_if_due()).await;
        self.refuse_if_overtaken()
    }

    /// Runs on each node's first core.
    pub async fn keep(self: Rc<Self>) {
        let rounds = Rounds::default();
        while !self.core.presence.is_leaving() {
            let is_known = self.trouble.attempt(&self.core, self.round(&rounds)).await;
            self.core.runtime.sleep(self.interval / if is_known { 1 } else { LOOKS_AN_INTERVAL_WHILE_WAITING }).await;
        }
    }

    /// Says whether the cluster knows this node's site.
    async fn round(&self, rounds: &Rounds) -> Result<bool, Failure> {
        let core = &self.core;
        core.control.catch_up().await.map_err(|_| Failure::NoAgreement)?;
        let stored = self.look().await?;
        self.refuse_if_overtaken()?;
        let (now, Claim { number, mut line, .. }) = (core.runtime.now(), core.view.state().archive_claims.latest);
        let (since, first_number) = rounds.first.get().unwrap_or((now, number));
        rounds.first.set(Some((since, first_number)));
        let (is_renewed, has_waited) =
            (rounds.last_number.replace(number) != number, now >= since + self.interval * WAITED_INTERVALS);
        let is_vouched_for = number == 0
            || number > first_number
            || core.view.state().archive_claims.sites.get(&core.address.node) == Some(&None);
        match self.known_site() {
            Some(site) if site == self.site && is_renewed => return Ok(true),
            site if site == Some(self.site) || is_vouched_for => {}
            _ if !has_waited => return Ok(false),
            Some(site) if site.directory == self.site.directory && !stored.is_empty() => {}
            _ if stored.is_empty() => line = core.runtime.random(),
            _ => return Err(Failure::Copied(self.folder()?)),
        }

        let claim = Claim { number: number + 1, line, random: core.runtime.random() };
        let command = Command::ClaimArchive { node: core.address.node, site: self.site, claim };
        if !matches!(core.control.propose_for_outcome(command).await, Ok(Outcome::Done)) {
            return Ok(false);
        }
        rounds.last_number.set(claim.number);
        let folder = self.folder()?;
        self.store.put(&format!("{folder}/{}", name_of(claim)), Bytes::new()).await?;
        // The one before stays, so that a listing which is made meanwhile does not miss both.
        for (_, name) in stored.iter().rev().skip(1) {
            self.store.delete(&format!("{folder}/{name}")).await?;
        }
        Ok(true)
    }

    fn known_site(&self) -> Option<Site> {
        self.core.view.state().archive_claims.sites.get(&self.core.address.node).copied().flatten()
    }

    fn folder(&self) -> Result<String, Failure> {
        Ok(cluster_folder(&self.core.view.state()).ok_or(Failure::NoAgreement)? + ".claims")
    }

    fn refuse_if_overtaken(&self) -> Result<(), Failure> {
        match self.looked.get() {
            Some((_, true)) => Err(Failure::Copied(self.folder()?)),
            _ => Ok(()),
        }
    }

    async fn look_if_due(&self) -> Result<(), Failure> {
        match self.looked.get() {
            Some((at, _)) if self.core.runtime.now() < at + self.interval => Ok(()),
            _ => self.look().await.map(drop),
        }
    }

    /// The store's claims with their names, the newest last.
    async fn look(&self) -> Result<Vec<(Claim, String)>, Failure> {
        let (core, began) = (&self.core, self.core.runtime.now());
        let listing = self.store.list(&self.folder()?).await?;
        let names = listing.unfinished.into_iter().chain(listing.objects.into_iter().map(|(name, _)| name));
        let stored = Vec::from_iter(names.filter_map(|name| Some((parse(&name)?, name))));
        let has_foreign = || stored.iter().any(|(claim, _)| core.view.state().archive_claims.is_foreign(*claim));
        if has_foreign() {
            core.control.catch_up().await.map_err(|_| Failure::NoAgreement)?;
        }
        self.looked.set(Some((began, has_foreign())));
        Ok(stored)
    }
}
