//! Reads tables side by side in the order of their digests, with a few pages of each in memory, and writes the result.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::vec::IntoIter;

use weirline_record::Offset;
use weirline_store::{BLOCK_BYTES, Disk};

use super::files::{self, Sink};
use super::table::{Latest, PAGE_KEYS, Table, encode_page};
use crate::replicas::{Replica, Replicas};

/// The keys that are handled between two yields.
const STRIDE: usize = 4_096;
/// The pages in memory, for all inputs together and for one.
const MOST_PAGES: u64 = 1_024;
const MOST_PAGES_EACH: u64 = 64;

struct Input {
    /// With its first page that has not been read.
    table: Option<(Rc<Table>, u64)>,
    keys: IntoIter<Latest>,
}

/// Gives each digest once, with its highest offset.
pub(super) struct Merge {
    inputs: Vec<Input>,
    /// The inputs from this one on have yet to give their first key.
    begun: usize,
    heap: BinaryHeap<Reverse<(Latest, usize)>>,
}

impl Merge {
    /// `sorted` are keys in memory.
    pub(super) fn new(tables: Vec<Rc<Table>>, sorted: Vec<Latest>) -> Merge {
        let inputs = tables.into_iter().map(|table| Input { table: Some((table, 0)), keys: IntoIter::default() });
        let inputs = inputs.chain([Input { table: None, keys: sorted.into_iter() }]).collect();
        Merge { inputs, begun: 0, heap: BinaryHeap::new() }
    }

    /// The next few keys. None are left once it gives none, and after an error it is of no more use.
    pub(super) async fn take(&mut self, disk: &dyn Disk) -> io::Result<Vec<Latest>> {
        while self.begun < self.inputs.len() {
            self.advance(disk, self.begun).await?;
            self.begun += 1;
        }
        let mut taken = Vec::new();
        while taken.len() < STRIDE
            && let Some(Reverse((key, at))) = self.heap.pop()
        {
            self.advance(disk, at).await?;
            if self.heap.peek().is_none_or(|Reverse((next, _))| next.digest != key.digest) {
                taken.push(key);
            }
        }
        Ok(taken)
    }

    async fn advance(&mut self, disk: &dyn Disk, at: usize) -> io::Result<()> {
        let pages = (MOST_PAGES / self.inputs.len() as u64).clamp(1, MOST_PAGES_EACH);
        let input = &mut self.inputs[at];
        if input.keys.as_slice().is_empty()
            && let Some((table, next)) = &mut input.table
            && *next < table.pages
        {
            let pages = *next..table.pages.min(*next + pages);
            *next = pages.end;
            input.keys = table.read(&*table.open(disk).await?, pages).await?.into_iter();
        }
        self.heap.extend(input.keys.next().map(|key| Reverse((key, at))));
        Ok(())
    }
}

/// Writes a table of the keys of `merge` that `keeps`.
pub(super) async fn write(
    replicas: &Replicas,
    replica: &Replica,
    offsets: Range<Offset>,
    mut merge: Merge,
    keeps: impl Fn(&Latest) -> bool,
) -> io::Result<Rc<Table>> {
    let (core, salt) = (&replicas.core, replicas.core.runtime.random());
    let fill = async |sink: &mut Sink<'_>| -> io::Result<String> {
        // A table for no offsets is one in which a pass sorts.
        if offsets.is_empty() {
            sink.use_reserve();
        }
        let (mut keys, mut pages) = (Vec::new(), 0);
        loop {
            core.runtime.yield_now().await;
            let taken = merge.take(&*core.disk).await?;
            keys.extend(taken.iter().copied().filter(&keeps));
            let ready = if taken.is_empty() { keys.len() } else { keys.len() / PAGE_KEYS * PAGE_KEYS };
            for page in keys[..ready].chunks(PAGE_KEYS) {
                sink.push(&encode_page(page, salt, pages)).await?;
                replicas.compactions.index_written_bytes.add(BLOCK_BYTES as u64);
                pages += 1;
            }
            keys.drain(..ready);
            if taken.is_empty() {
                return Ok(Table::name(&offsets, pages, salt));
            }
        }
    };
    let path = files::create(replicas, replica, fill).await?;
    Ok(Rc::new(Table::at(&path).expect("it has just been given a table's name")))
}
