//! One simulated file: what a read sees, and what a crash would leave.
//!
//! Blocks are shared between the two views, and blocks of zeros take no memory.

use std::collections::BTreeMap;
use std::rc::Rc;

use crate::BLOCK_BYTES;
use crate::format::BLOCK;

/// The unit that a torn write is kept or lost in.
pub const SECTOR_BYTES: usize = 512;

type Block = Rc<[u8]>;

#[derive(Clone, Default)]
struct View {
    size: u64,
    blocks: BTreeMap<u64, Block>,
}

#[derive(Clone)]
enum Change {
    Write { position: u64, blocks: Vec<Block> },
    Resize(u64),
}

impl View {
    fn edit(&mut self, number: u64) -> &mut [u8] {
        Rc::make_mut(self.blocks.entry(number).or_insert_with(|| Rc::from([0; BLOCK_BYTES])))
    }

    fn apply(&mut self, change: &Change) {
        match change {
            Change::Write { position, blocks } => {
                self.blocks.extend((position / BLOCK..).zip(blocks.iter().cloned()));
                self.size = self.size.max(position + blocks.len() as u64 * BLOCK);
            }
            Change::Resize(size) => {
                self.blocks.split_off(&size.div_ceil(BLOCK));
                if self.blocks.contains_key(&(size / BLOCK)) {
                    self.edit(size / BLOCK)[(size % BLOCK) as usize..].fill(0);
                }
                self.size = *size;
            }
        }
    }

    /// Loses a change, keeps it, or keeps some of its sectors: the first few, all but one, or any.
    fn apply_by_chance(&mut self, change: &Change, random: &mut fastrand::Rng) {
        let fate = random.u8(..5);
        match change {
            _ if fate == 0 => {}
            Change::Write { position, blocks } if fate > 1 => {
                let sectors = blocks.iter().flat_map(|block| block.chunks(SECTOR_BYTES));
                let chosen = random.usize(..=blocks.len() * BLOCK_BYTES / SECTOR_BYTES);
                for (number, sector) in sectors.enumerate() {
                    if [number < chosen, number != chosen, random.bool()][usize::from(fate) - 2] {
                        let at = position + (number * SECTOR_BYTES) as u64;
                        self.edit(at / BLOCK)[(at % BLOCK) as usize..][..SECTOR_BYTES].copy_from_slice(sector);
                        self.size = self.size.max(at + SECTOR_BYTES as u64);
                    }
                }
            }
            Change::Resize(_) if fate > 2 => {}
            _ => self.apply(change),
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct Content {
    current: View,
    durable: View,
    unsynced: Vec<Change>,
    /// A block that the device cannot read until it is written again.
    pub unreadable: Option<u64>,
}

impl Content {
    pub fn size(&self) -> u64 {
        self.current.size
    }

    pub fn read(&self, position: u64, length: usize) -> Vec<u8> {
        let end = position.saturating_add(length as u64).min(self.size()).max(position);
        let mut bytes = vec![0; (end - position) as usize];
        for (number, block) in self.current.blocks.range(position / BLOCK..end.div_ceil(BLOCK)) {
            let (from, to) = (position.max(number * BLOCK), end.min((number + 1) * BLOCK));
            let source = &block[(from % BLOCK) as usize..][..(to - from) as usize];
            bytes[(from - position) as usize..][..source.len()].copy_from_slice(source);
        }
        bytes
    }

    pub fn write<'a>(&mut self, position: u64, parts: impl Iterator<Item = &'a [u8]>, synced: bool) {
        let blocks: Vec<Block> = parts.flat_map(|part| part.chunks(BLOCK_BYTES)).map(Rc::from).collect();
        let written = position / BLOCK..position / BLOCK + blocks.len() as u64;
        self.unreadable.take_if(|block| written.contains(block));
        let change = Change::Write { position, blocks };
        self.current.apply(&change);
        if !synced {
            return self.unsynced.push(change);
        }
        // Earlier changes that would undo this one are ordered before it; the others stay at risk.
        let undoes = |earlier: &Change| match earlier {
            Change::Write { position, blocks } => {
                position / BLOCK < written.end && written.start < position / BLOCK + blocks.len() as u64
            }
            Change::Resize(_) => true,
        };
        for earlier in std::mem::take(&mut self.unsynced) {
            if undoes(&earlier) { self.durable.apply(&earlier) } else { self.unsynced.push(earlier) }
        }
        self.durable.apply(&change);
    }

    pub fn resize(&mut self, size: u64) {
        self.current.apply(&Change::Resize(size));
        self.unsynced.push(Change::Resize(size));
    }

    pub fn sync(&mut self) {
        self.unsynced.drain(..).for_each(|change| self.durable.apply(&change));
    }

    /// What a crash does, and what a failed sync does: a later sync succeeds without bringing anything back.
    pub fn lose_unsynced(&mut self, random: &mut fastrand::Rng) {
        if !self.unsynced.is_empty() {
            self.unsynced.drain(..).for_each(|change| self.durable.apply_by_chance(&change, random));
            self.current = self.durable.clone();
        }
    }

    pub fn flip(&mut self, byte: u64, bit: u8) {
        for view in [&mut self.current, &mut self.durable] {
            if byte < view.size {
                view.edit(byte / BLOCK)[(byte % BLOCK) as usize] ^= 1 << (bit % 8);
            }
        }
    }

    /// A byte in one of the blocks that have been written.
    pub fn random_byte(&self, random: &mut fastrand::Rng) -> Option<u64> {
        let number = random.choice(self.current.blocks.keys())?;
        Some((number * BLOCK + random.u64(..BLOCK)).min(self.size() - 1))
    }

    pub fn has_data(&self) -> bool {
        !self.current.blocks.is_empty()
    }
}
