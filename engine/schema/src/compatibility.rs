//! Whether a new version of a schema takes all that the old one took.
//!
//! The two are compared as sets of values, with one allowance: a property that the old version does not name counts as
//! unused. Otherwise no optional property could be added to an object that allows others, as most do.

use std::collections::BTreeSet;

use jsonschema::PatternOptions;
use jsonschema::canonical::{CanonicalSchema, Containment};
use serde_json::{Map, Value};

use crate::outline::Outline;
use crate::{LARGE_PATTERN_BYTES, excerpt, on_large_stack, parse};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Incompatible {
    /// With a schema of that data, if it can be written down.
    #[error("it would refuse data that the present one takes{}", like(.0))]
    Refuses(Option<String>),
    #[error("it cannot be shown to take all the data that the present one takes")]
    Undecided,
}

fn like(lost: &Option<String>) -> String {
    lost.as_ref().map(|schema| format!(", namely what matches {schema}")).unwrap_or_default()
}

/// For two texts that compile. It can take seconds, so keep it off a core.
pub fn check_compatible(old: &str, new: &str) -> Result<(), Incompatible> {
    on_large_stack(|| compare(old, new)).flatten().unwrap_or(Err(Incompatible::Undecided))
}

fn compare(old: &str, new: &str) -> Option<Result<(), Incompatible>> {
    let (mut old, new) = (parse(old).ok()?, parse(new).ok()?);
    if without_notes(&old) == without_notes(&new) {
        return Some(Ok(()));
    }
    let taken = names_in_doubt(&old)?;
    rule_out_added(&mut old, &new, &taken);
    let (old, new) = (canonical(&old)?, canonical(&new)?);
    match new.covers(&old).ok()? {
        Containment::Yes => Some(Ok(())),
        Containment::No => {
            let lost = old.subtract(&new).ok().map(|lost| excerpt(without_notes(&lost.to_json_schema()).1));
            Some(Err(Incompatible::Refuses(lost)))
        }
        Containment::Unknown(_) => None,
    }
}

fn canonical(schema: &Value) -> Option<CanonicalSchema> {
    let patterns = PatternOptions::regex().size_limit(LARGE_PATTERN_BYTES).dfa_size_limit(LARGE_PATTERN_BYTES);
    let options = jsonschema::canonical::options().offline().should_ignore_unknown_formats(true);
    options.with_pattern_options(patterns).canonicalize(schema).ok()
}

/// Its draft, and what it says at its top level but for that and the notes for people.
fn without_notes(schema: &Value) -> (Option<&Value>, Value) {
    let mut rest = schema.clone();
    if let Some(keywords) = rest.as_object_mut() {
        keywords
            .retain(|keyword, _| !["$schema", "$comment", "title", "description", "examples"].contains(&&**keyword));
    }
    (schema.get("$schema"), rest)
}

/// If several subschemas may describe one object, a name that any of them has may be in use wherever it is added.
fn names_in_doubt(old: &Value) -> Option<BTreeSet<String>> {
    let subschemas = Outline::of(old).ok()?.subschemas;
    let has_any = |schema: &Value, keywords: &[&str]| keywords.iter().any(|&keyword| schema.get(keyword).is_some());
    let mixes = |schema: &&Value| {
        has_any(schema, &["allOf", "if", "dependencies", "dependentSchemas", "dependentRequired"])
            || (has_any(schema, &["properties", "required"]) && has_any(schema, &["anyOf", "oneOf", "$ref"]))
    };
    let mut names = BTreeSet::new();
    if subschemas.iter().any(mixes) {
        for schema in subschemas {
            names.extend(schema["properties"].as_object().into_iter().flat_map(Map::keys).cloned());
            names.extend(required_by(schema).map(str::to_owned));
        }
    }
    Some(names)
}

fn required_by(schema: &Value) -> impl Iterator<Item = &str> {
    schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// Has `old` refuse the properties that `new` is the first to name, at the same place in both.
fn rule_out_added(old: &mut Value, new: &Value, taken: &BTreeSet<String>) {
    let takes_any = ["patternProperties", "const", "enum"].iter().all(|&keyword| old.get(keyword).is_none())
        && old.get("additionalProperties").is_none_or(|others| *others == true);
    let is_added = |name: &&String| {
        old["properties"].get(name.as_str()).is_none()
            && !taken.contains(*name)
            && required_by(old).all(|required| required != name.as_str())
    };
    let named = new["properties"].as_object().into_iter().flat_map(Map::keys);
    let added = Vec::from_iter(named.filter(is_added).filter(|_| takes_any));
    let Some(old) = old.as_object_mut() else { return };
    for (keyword, inner) in old.iter_mut() {
        match (keyword.as_str(), inner, &new[keyword]) {
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(old), new) => {
                old.iter_mut().for_each(|(name, old)| rule_out_added(old, &new[name], taken));
            }
            ("allOf" | "anyOf" | "oneOf" | "prefixItems" | "items", Value::Array(old), Value::Array(new)) => {
                old.iter_mut().zip(new).for_each(|(old, new)| rule_out_added(old, new, taken));
            }
            ("items" | "additionalProperties" | "then" | "else", old, new) => rule_out_added(old, new, taken),
            _ => {}
        }
    }
    for name in added {
        old.entry("properties").or_insert_with(|| Map::new().into())[name] = false.into();
    }
}
