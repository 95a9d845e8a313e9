//! Rules about the text of the repository.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// Past this, a file has very likely grown a second job.
const MOST_LINES: usize = 600;

/// Ways past the broker's public interface that a manifest does not show: its inspector, which passes no admission, and
/// the compiling of another package's files.
const BACK_DOORS: &[&str] = &[".inspect()", "Broker::inspect", "Inspector", "#[path", "include!("];
/// What the broker offers to services alone, since it checks no caller.
const SERVICE_DOORS: &[&str] = &[
    ".control()",
    ".logs()",
    ".cursor_groups()",
    ".cursor_host()",
    ".context_for(",
    ".with_all_grants()",
    "broker::service",
];

pub(crate) fn sources(folder: &Path) -> Vec<(PathBuf, String)> {
    let mut found = Vec::new();
    for path in fs::read_dir(folder).expect("a readable folder").map(|entry| entry.expect("a readable entry").path()) {
        let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        if path.is_dir() && !name.starts_with('.') && !["target", "node_modules"].contains(&name) {
            found.extend(sources(&path));
        } else if [".rs", ".py", ".sh"].iter().any(|ending| name.ends_with(ending)) {
            let text = fs::read_to_string(&path).expect("source is UTF-8");
            found.push((path, text));
        } else if !name.contains('.') {
            let script = fs::read_to_string(&path).ok().filter(|text| text.starts_with("#!"));
            found.extend(script.map(|text| (path, text)));
        }
    }
    found
}

/// The folder of each package below `root`.
pub fn packages(root: &Path) -> BTreeSet<PathBuf> {
    let roots =
        sources(root).into_iter().filter(|(path, _)| path.ends_with("src/lib.rs") || path.ends_with("src/main.rs"));
    roots.filter_map(|(path, _)| Some(path.ancestors().nth(2)?.to_owned())).collect()
}

/// The source files under `root` that are too long.
pub fn overlong_sources(root: &Path) -> Vec<PathBuf> {
    sources(root).into_iter().filter(|(_, text)| text.lines().count() > MOST_LINES).map(|(path, _)| path).collect()
}

fn trespasses(package: &Path, doors: &[&'static str]) -> Vec<(PathBuf, &'static str)> {
    let ways = |(path, text): (PathBuf, String)| {
        doors.iter().filter(move |way| text.contains(**way)).map(move |&way| (path.clone(), way))
    };
    sources(&package.join("src")).into_iter().flat_map(ways).collect()
}

/// The sources of the service in `package` that go round the broker's public interface, each with its way.
pub fn trespasses_of_service(package: &Path) -> Vec<(PathBuf, &'static str)> {
    trespasses(package, BACK_DOORS)
}

/// The same for an adapter, which has less of that interface.
pub fn trespasses_of_adapter(package: &Path) -> Vec<(PathBuf, &'static str)> {
    trespasses(package, &[BACK_DOORS, SERVICE_DOORS].concat())
}

/// The names in the last column of `table`, a Markdown page, that look like tests and that no source under `root` defines.
pub fn unknown_tests(root: &Path, table: &str) -> Vec<String> {
    let sources = sources(root);
    let last_cells = table.lines().filter_map(|line| line.trim_end().strip_suffix('|')?.rsplit('|').next());
    let quoted = last_cells.flat_map(|cell| cell.split('`').skip(1).step_by(2));
    let names = quoted.filter(|name| name.contains('_') && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'));
    let is_defined = |name: &&str| {
        let definitions = [format!("fn {name}("), format!("def {name}("), format!("\n{name}() ")];
        sources.iter().any(|(_, text)| definitions.iter().any(|definition| text.contains(definition)))
    };
    names.filter(|name| !is_defined(name)).map(str::to_owned).collect()
}
