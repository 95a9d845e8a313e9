//! Repository rules, as functions over a workspace, so that a test can also run them on a planted violation.

mod layers;
mod manual;
mod modules;
mod sources;

use std::path::{Path, PathBuf};

pub use layers::dependency_violations;
pub use manual::broken_links;
pub use modules::{module_cycles, scattered_types};
pub use sources::{overlong_sources, packages, trespasses_of_adapter, trespasses_of_service, unknown_tests};

/// The root of this repository.
pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("this crate is two folders down").to_owned()
}
