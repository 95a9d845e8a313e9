//! Storage on real processes. The ignored tests mount file systems, and are the system suite `storage`.

mod backup;
mod damage;
mod dedup;
mod directories;
mod file_systems;
mod hold;
mod incremental;
mod mount;
mod retention;
mod support;
