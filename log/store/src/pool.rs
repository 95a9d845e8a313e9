//! What the logs of one core share, so that an idle log holds none of it: the handles and mapped indexes of the
//! segments that were read last.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use bytes::Bytes;

use crate::DiskFile;
use crate::names::SegmentId;

/// One core's shared handles. Clones share them.
#[derive(Clone)]
pub struct Pool(Rc<RefCell<Shared>>);

struct Shared {
    /// The least recently used comes first.
    readers: VecDeque<((u64, SegmentId), Reader)>,
    max_readers: usize,
    logs: u64,
}

#[derive(Clone, Default)]
pub(crate) struct Reader {
    pub file: Option<Rc<dyn DiskFile>>,
    pub points: Option<Bytes>,
}

impl Default for Pool {
    fn default() -> Pool {
        Pool::new(256)
    }
}

impl Pool {
    /// A pool that keeps at most `readers` segments open for reading.
    pub fn new(readers: usize) -> Pool {
        Pool(Rc::new(RefCell::new(Shared { readers: VecDeque::new(), max_readers: readers.max(1), logs: 0 })))
    }

    pub(crate) fn next_log(&self) -> u64 {
        let mut shared = self.0.borrow_mut();
        shared.logs += 1;
        shared.logs
    }

    /// Looks at or changes what is kept for a segment, which becomes the most recently used.
    pub(crate) fn with_reader<T>(&self, log: u64, id: SegmentId, access: impl FnOnce(&mut Reader) -> T) -> T {
        let mut shared = self.0.borrow_mut();
        let at = shared.readers.iter().rposition(|(key, _)| *key == (log, id));
        let mut reader = at.and_then(|at| shared.readers.remove(at)).unwrap_or(((log, id), Reader::default()));
        let result = access(&mut reader.1);
        if shared.readers.len() >= shared.max_readers {
            shared.readers.pop_front();
        }
        shared.readers.push_back(reader);
        result
    }

    /// Closes a log's segments that are `gone`: an open handle would keep a deleted file's space.
    pub(crate) fn forget(&self, log: u64, gone: impl Fn(SegmentId) -> bool) {
        self.0.borrow_mut().readers.retain(|((owner, id), _)| *owner != log || !gone(*id));
    }
}
