//! What can be told of a schema without any data: where it refers to, and how much work it gives one value.

use std::collections::{BTreeSet, HashMap, HashSet};

use percent_encoding::percent_decode_str;
use serde_json::Value;

use crate::{InvalidSchema, excerpt};

const MOST_PATTERNS: usize = 128;
/// Of the subschemas that apply to one and the same value, through references and keywords such as `allOf`.
const MOST_APPLIED: u64 = 4096;
const MOST_LEVELS: u32 = 32;

/// Each keyword that holds subschemas, and whether it holds them by name.
const FOR_SAME_VALUE: [(&str, bool); 9] = [
    ("allOf", false),
    ("anyOf", false),
    ("oneOf", false),
    ("not", false),
    ("if", false),
    ("then", false),
    ("else", false),
    ("dependentSchemas", true),
    ("dependencies", true),
];
const FOR_OTHER_VALUES: [(&str, bool); 13] = [
    ("properties", true),
    ("patternProperties", true),
    ("additionalProperties", false),
    ("unevaluatedProperties", false),
    ("propertyNames", false),
    ("items", false),
    ("prefixItems", false),
    ("additionalItems", false),
    ("unevaluatedItems", false),
    ("contains", false),
    ("contentSchema", false),
    ("$defs", true),
    ("definitions", true),
];

pub(crate) struct Outline<'a> {
    /// Every subschema that is an object.
    pub subschemas: Vec<&'a Value>,
    /// The most that apply to one value.
    pub most_applied: u64,
    /// How many different ones it has.
    pub patterns: usize,
    /// The most that one object's names are matched with.
    pub name_patterns: usize,
}

fn under<'a>(schema: &'a Value, keywords: &[(&str, bool)]) -> Vec<&'a Value> {
    let mut found = Vec::new();
    for &(keyword, is_named) in keywords {
        match schema.get(keyword) {
            Some(Value::Array(list)) => found.extend(list),
            Some(Value::Object(named)) if is_named => found.extend(named.values()),
            one => found.extend(one),
        }
    }
    found
}

fn refusal<T>(cause: impl Into<String>) -> Result<T, InvalidSchema> {
    Err(InvalidSchema(cause.into()))
}

/// Those that apply to the same value as `schema` does.
fn applied<'a>(root: &'a Value, schema: &'a Value) -> Result<Vec<&'a Value>, InvalidSchema> {
    let mut found = under(schema, &FOR_SAME_VALUE);
    if let Some(keyword) = ["$dynamicRef", "$recursiveRef"].into_iter().find(|&keyword| schema[keyword].is_string()) {
        return refusal(format!("{keyword} is not supported; use $ref"));
    }
    if let Some(reference) = schema["$ref"].as_str() {
        let shown = excerpt(reference);
        let Some(pointer) = reference.strip_prefix('#') else {
            return refusal(format!("the $ref {shown:?} is outside the schema; copy what it names into $defs"));
        };
        match root.pointer(&percent_decode_str(pointer).decode_utf8_lossy()) {
            Some(target) => found.push(target),
            None => return refusal(format!("the $ref {shown:?} is no JSON pointer to a part of the schema")),
        }
    }
    Ok(found)
}

/// How many subschemas apply with each, and in how many levels. `None` while that is being worked out.
type Sums = HashMap<*const Value, Option<(u64, u32)>>;

fn sum_up(root: &Value, schema: &Value, sums: &mut Sums, level: u32) -> Result<(u64, u32), InvalidSchema> {
    let too_deep = || refusal(format!("subschemas for one value nest more than {MOST_LEVELS} levels deep"));
    match sums.get(&std::ptr::from_ref(schema)) {
        Some(&Some(known)) => return Ok(known),
        Some(None) => return refusal("a $ref leads back to itself without going into a property or an item"),
        None if level > MOST_LEVELS => return too_deep(),
        None => {}
    }
    sums.insert(std::ptr::from_ref(schema), None);
    let (mut count, mut levels) = (1, 1);
    for inner in applied(root, schema)? {
        let (more, below) = sum_up(root, inner, sums, level + 1)?;
        (count, levels) = (count + more, u32::max(levels, below + 1));
    }
    if count > MOST_APPLIED {
        return refusal(format!("more than {MOST_APPLIED} subschemas apply to one value"));
    }
    sums.insert(std::ptr::from_ref(schema), Some((count, levels)));
    if levels > MOST_LEVELS { too_deep() } else { Ok((count, levels)) }
}

impl<'a> Outline<'a> {
    pub fn of(root: &'a Value) -> Result<Outline<'a>, InvalidSchema> {
        let mut outline = Outline { subschemas: Vec::new(), most_applied: 0, patterns: 0, name_patterns: 0 };
        let (mut waiting, mut seen, mut sums, mut patterns) =
            (vec![root], HashSet::new(), Sums::new(), BTreeSet::new());
        while let Some(schema) = waiting.pop() {
            if !schema.is_object() || !seen.insert(std::ptr::from_ref(schema)) {
                continue;
            }
            outline.subschemas.push(schema);
            outline.most_applied = outline.most_applied.max(sum_up(root, schema, &mut sums, 1)?.0);
            waiting.extend(applied(root, schema)?.into_iter().chain(under(schema, &FOR_OTHER_VALUES)));
            let of_names = Vec::from_iter(schema["patternProperties"].as_object().into_iter().flat_map(|it| it.keys()));
            let checks_names = schema.get("propertyNames").is_some();
            outline.name_patterns = outline.name_patterns.max(of_names.len() + usize::from(checks_names));
            patterns.extend(of_names.into_iter().map(String::as_str).chain(schema["pattern"].as_str()));
        }
        outline.patterns = patterns.len();
        if outline.patterns > MOST_PATTERNS {
            return refusal(format!("it has more than {MOST_PATTERNS} different patterns"));
        }
        // Below one, `#` would mean something else.
        let has_id = |schema: &&Value| {
            ["$id", "id"].iter().any(|&id| schema[id].as_str().is_some_and(|id| !id.starts_with('#')))
        };
        if outline.subschemas.iter().skip(1).any(has_id) && outline.subschemas.iter().any(|it| it["$ref"].is_string()) {
            return refusal("a schema with $ref can have an $id only at its top level");
        }
        Ok(outline)
    }
}
