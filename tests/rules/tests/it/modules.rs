use std::fs;

use tempfile::TempDir;
use weirline_rules::{module_cycles, packages, repository, scattered_types};

fn package_of(files: &[(&str, &str)]) -> TempDir {
    let package = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = package.path().join("src").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    package
}

/// Types that have yet to be split, by package. Nothing is added here.
const SCATTERED: &[&str] = &[];

#[test]
fn no_type_has_its_methods_in_several_files() {
    let (root, mut found) = (repository(), Vec::new());
    for package in packages(&root) {
        let name = package.strip_prefix(&root).unwrap().display();
        found.extend(scattered_types(&package).iter().map(|scattered| format!("{name} {scattered}")));
    }
    let types: Vec<&str> = found.iter().filter_map(|line| line.split(':').next()).collect();
    assert_eq!(types, SCATTERED, "{found:#?}");
}

#[test]
fn planted_scattered_type_is_found() {
    let package = package_of(&[
        ("a.rs", "struct Wide<T>(T); impl<T> Wide<T> {} struct Twin; impl Twin {} struct Shown; impl Shown {}"),
        ("b/c.rs", "impl<T> crate::a::Wide<T> {} enum Twin {} impl Twin {} impl Clone for Shown {}"),
        ("d.rs", "#[cfg(test)] mod tests { impl Shown {} }"),
    ]);
    assert_eq!(scattered_types(package.path()), ["Wide: a.rs, b/c.rs"]);
}

/// The engine's packages that are one part each, and whose modules still use each other. Nothing is added here.
const TANGLED: &[&str] = &["engine/io", "engine/partition"];

/// A part is a top-level module of one of the engine's packages.
#[test]
fn no_module_cycle_crosses_the_border_of_a_part() {
    let root = repository();
    for package in packages(&root).iter().filter(|package| package.starts_with(root.join("engine"))) {
        let (name, cycles) = (package.strip_prefix(&root).unwrap().to_string_lossy(), module_cycles(package));
        assert_eq!(!cycles.is_empty(), TANGLED.contains(&&*name), "{name}: {cycles:#?}");
    }
}

#[test]
fn planted_module_cycle_is_found() {
    let package = package_of(&[
        ("lib.rs", "mod a; mod b; mod c; mod d; pub use self::c::{C, Other};"),
        ("a/mod.rs", "use self::inner::I; use crate::{b::B, d::D};"),
        ("a/inner.rs", "use super::A;"),
        ("b.rs", "fn f() { crate::C::new(); }"),
        ("c/deep.rs", "use super::super::a::A;"),
        ("d.rs", "#[cfg(test)] mod tests { use crate::a::A; }"),
    ]);
    assert_eq!(module_cycles(package.path()), ["a uses b", "b uses c", "c uses a"]);
}
