//! The parts of the engine that run without a runtime.

mod dispatcher;
