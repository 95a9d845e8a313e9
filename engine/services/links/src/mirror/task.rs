//! A task that ends with its handle.

use std::rc::Rc;

use futures_util::FutureExt;
use futures_util::future::{AbortHandle, abortable};
use weirline_runtime::Runtime;

pub(super) struct Task(AbortHandle);

impl Task {
    pub fn spawn(runtime: &Rc<dyn Runtime>, work: impl Future<Output = ()> + 'static) -> Task {
        let (work, handle) = abortable(work);
        runtime.spawn(work.map(drop));
        Task(handle)
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}
