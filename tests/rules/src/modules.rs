//! Rules about the modules and types within one package. Between packages, Cargo allows no cycle.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use syn::visit::{self, Visit};
use syn::{Item, ItemImpl, ItemMod, ItemUse, Type, UseTree};

use crate::sources::sources;

/// What one file says, outside its unit tests.
#[derive(Default)]
struct Outline {
    defined_types: BTreeSet<String>,
    inherent_impls: BTreeSet<String>,
    /// Each path that it imports or names, by its segments.
    paths: Vec<Vec<String>>,
}

impl Outline {
    fn add_use(&mut self, mut path: Vec<String>, tree: &UseTree) {
        match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                self.add_use(path, &step.tree);
            }
            UseTree::Group(group) => group.items.iter().for_each(|tree| self.add_use(path.clone(), tree)),
            UseTree::Name(name) => self.paths.push([path, vec![name.ident.to_string()]].concat()),
            UseTree::Rename(name) => self.paths.push([path, vec![name.ident.to_string()]].concat()),
            UseTree::Glob(_) => self.paths.push(path),
        }
    }
}

impl Visit<'_> for Outline {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Struct(item) => drop(self.defined_types.insert(item.ident.to_string())),
            Item::Enum(item) => drop(self.defined_types.insert(item.ident.to_string())),
            _ => {}
        }
        visit::visit_item(self, item);
    }

    fn visit_item_mod(&mut self, item: &ItemMod) {
        if item.ident != "tests" {
            visit::visit_item_mod(self, item);
        }
    }

    fn visit_item_impl(&mut self, item: &ItemImpl) {
        if let (None, Type::Path(own)) = (&item.trait_, &*item.self_ty) {
            self.inherent_impls.extend(own.path.segments.last().map(|last| last.ident.to_string()));
        }
        visit::visit_item_impl(self, item);
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add_use(Vec::new(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.paths.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }
}

/// By the path below the package's `src`.
fn outlines(package: &Path) -> BTreeMap<PathBuf, Outline> {
    let src = package.join("src");
    let is_rust = |path: &Path| path.extension().is_some_and(|it| it == "rs") && !path.ends_with("tests.rs");
    let outline = |(path, text): (PathBuf, String)| {
        let mut outline = Outline::default();
        outline.visit_file(&syn::parse_file(&text).unwrap_or_else(|error| panic!("{}: {error}", path.display())));
        (path.strip_prefix(&src).expect("it was found there").to_owned(), outline)
    };
    sources(&src).into_iter().filter(|(path, _)| is_rust(path)).map(outline).collect()
}

/// Each type of `package` that has inherent `impl` blocks in several files, with those files.
pub fn scattered_types(package: &Path) -> Vec<String> {
    let outlines = outlines(package);
    let names: BTreeSet<&String> = outlines.values().flat_map(|outline| &outline.inherent_impls).collect();
    let describe = |name: &String| {
        let files: Vec<_> = outlines.iter().filter(|(_, outline)| outline.inherent_impls.contains(name)).collect();
        // Files that each define a type of this name have one each.
        let is_shared = files.len() > 1 && files.iter().any(|(_, outline)| !outline.defined_types.contains(name));
        let paths: Vec<String> = files.iter().map(|(path, _)| path.display().to_string()).collect();
        is_shared.then(|| format!("{name}: {}", paths.join(", ")))
    };
    names.into_iter().filter_map(describe).collect()
}

/// The modules from the root down to the one in `file`.
fn module_of(file: &Path) -> Vec<String> {
    let names = file.with_extension("");
    let names = names.iter().map(|name| name.to_string_lossy().into_owned());
    names.filter(|name| !["lib", "main", "mod"].contains(&name.as_str())).collect()
}

/// The name in the package's root that `path` goes through, if it does.
fn name_in_root<'a>(module: &[String], path: &'a [String]) -> Option<&'a String> {
    let steps_up = path.iter().take_while(|segment| *segment == "super").count();
    match path.first()?.as_str() {
        "crate" => path.get(1),
        _ => path.get(steps_up).filter(|_| steps_up == module.len()),
    }
}

/// Each use of one top-level module of `package` by another that leads round in a circle. A name that the root only
/// passes on counts as its module's.
pub fn module_cycles(package: &Path) -> Vec<String> {
    let files: Vec<_> = outlines(package).into_iter().map(|(file, outline)| (module_of(&file), outline)).collect();
    let modules: BTreeSet<&String> = files.iter().filter_map(|(module, _)| module.first()).collect();
    let mut homes: BTreeMap<&String, &String> = modules.iter().map(|&module| (module, module)).collect();
    for path in files.iter().filter(|(module, _)| module.is_empty()).flat_map(|(_, root)| &root.paths) {
        let first = path.iter().find(|segment| *segment != "self" && *segment != "crate");
        if let Some((name, home)) = path.last().zip(first.filter(|first| modules.contains(first))) {
            homes.entry(name).or_insert(home);
        }
    }
    let mut uses = BTreeSet::new();
    for (module, outline) in &files {
        let used = outline.paths.iter().filter_map(|path| homes.get(name_in_root(module, path)?));
        uses.extend(used.filter_map(|&used| Some((module.first().filter(|&user| user != used)?, used))));
    }
    let leads_to = |from: &String, to: &String| {
        let (mut seen, mut next) = (BTreeSet::new(), vec![from]);
        while let Some(module) = next.pop() {
            next.extend(
                uses.iter().filter(|(user, used)| *user == module && seen.insert(*used)).map(|(_, used)| *used),
            );
        }
        seen.contains(to)
    };
    uses.iter().filter(|(user, used)| leads_to(used, user)).map(|(user, used)| format!("{user} uses {used}")).collect()
}
