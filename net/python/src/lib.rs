//! `weirline._native`: the Rust SDK, for the Python package beside it. `weirline/_native.pyi` has its types.
//!
//! One background thread does all the I/O, and never takes the GIL. A call that may wait gives an [`Operation`], which
//! the package's blocking and asyncio classes each drive in their own way.

#![forbid(unsafe_code)]

mod client;
mod consumer;
mod error;
mod event;
mod operation;
mod producer;
mod runtime;
mod worker;

use pyo3::prelude::*;

use self::operation::Operation;

#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<Operation>()?;
    module.add_class::<operation::Bell>()?;
    module.add_class::<client::Client>()?;
    module.add_class::<producer::Producer>()?;
    module.add_class::<producer::Receipt>()?;
    module.add_class::<producer::Position>()?;
    module.add_class::<consumer::Consumer>()?;
    module.add_class::<consumer::Job>()?;
    module.add_class::<consumer::Delivery>()?;
    module.add_class::<worker::Worker>()?;
    module.add_class::<worker::Verdict>()?;
    module.add_function(wrap_pyfunction!(client::connect, module)?)?;
    module.add_function(wrap_pyfunction!(runtime::note_fork, module)?)?;
    module.add_function(wrap_pyfunction!(runtime::close_all, module)?)
}
