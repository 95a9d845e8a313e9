//! Rules about the manual: README.md and the pages in `docs`.

use std::fs;
use std::path::{Path, PathBuf};

fn pages(root: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(root.join("docs")).expect("a readable folder");
    let mut pages: Vec<_> = entries.map(|entry| entry.expect("a readable entry").path()).collect();
    pages.retain(|path| path.extension().is_some_and(|extension| extension == "md"));
    pages.sort();
    pages
}

/// The lines of a page that are outside its code blocks.
fn prose(page: &Path) -> Vec<String> {
    let text = fs::read_to_string(page).expect("a page is UTF-8");
    text.split("```").step_by(2).flat_map(str::lines).map(str::to_owned).collect()
}

fn links(page: &Path) -> Vec<String> {
    let lines = prose(page);
    let targets = lines.iter().flat_map(|line| line.split("](").skip(1)).filter_map(|rest| rest.split_once(')'));
    targets.map(|(target, _)| target.to_owned()).filter(|target| !target.contains("://")).collect()
}

fn has_heading(page: &Path, anchor: &str) -> bool {
    prose(page).iter().filter(|line| line.starts_with('#')).any(|heading| {
        let words = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
        words.chars().filter(|c| c.is_alphanumeric() || "-_".contains(*c)).eq(anchor.chars())
    })
}

/// Each link that leads to no file or heading, and each page that the README does not link to.
pub fn broken_links(root: &Path) -> Vec<String> {
    let readme = root.join("README.md");
    let name = |page: &Path| page.strip_prefix(root).expect("a page is below the root").display().to_string();
    let mut broken = Vec::new();
    for page in pages(root).iter().chain([&readme]) {
        for link in links(page) {
            let (file, anchor) =
                link.split_once('#').map_or((link.as_str(), None), |(file, anchor)| (file, Some(anchor)));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !target.exists() || anchor.is_some_and(|anchor| !has_heading(&target, anchor)) {
                broken.push(format!("{} links to {link}", name(page)));
            }
        }
    }
    let listed = links(&readme);
    let unlisted = pages(root).into_iter().map(|page| name(&page)).filter(|page| !listed.contains(page));
    broken.extend(unlisted.map(|page| format!("README.md does not link to {page}")));
    broken
}
