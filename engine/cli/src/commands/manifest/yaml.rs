//! Between YAML and JSON values.
//!
//! Values are built from the parser's events, so that a key such as `007` keeps its spelling, and so that neither depth
//! nor aliases can make a small file large.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::{Map, Value};
use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::scanner::TScalarStyle;
use yaml_rust2::{Yaml, YamlEmitter};

const MOST_DEPTH: usize = 200;
/// Of text and of values, counting what each anchor and alias copies.
const MOST_WEIGHT: usize = 256 << 20;
const VALUE_WEIGHT: usize = 64;

struct Loader<'a> {
    parser: Parser<std::str::Chars<'a>>,
    line: usize,
    /// With the weight of each.
    anchors: BTreeMap<usize, (Value, usize)>,
    weight: usize,
}

/// The one document of `text`; `null` if it has none.
pub fn parse(text: &str) -> anyhow::Result<Value> {
    let mut loader = Loader { parser: Parser::new_from_str(text), line: 1, anchors: BTreeMap::new(), weight: 0 };
    loader.document().with_context(|| format!("line {}", loader.line))
}

impl Loader<'_> {
    fn next(&mut self) -> anyhow::Result<Event> {
        let token = self.parser.next_token();
        self.line = token.as_ref().map_or_else(|error| error.marker().line(), |(_, marker)| marker.line());
        Ok(token.map_err(|error| anyhow!("this is not YAML: {}", error.info()))?.0)
    }

    fn document(&mut self) -> anyhow::Result<Value> {
        let mut document = Value::Null;
        loop {
            match self.next()? {
                Event::StreamEnd => return Ok(document),
                Event::StreamStart | Event::DocumentStart | Event::DocumentEnd | Event::Nothing => {}
                event => match self.value(event, 0)? {
                    Value::Null => {}
                    value if document.is_null() => document = value,
                    _ => bail!("the file has more than one document"),
                },
            }
        }
    }

    fn value(&mut self, event: Event, depth: usize) -> anyhow::Result<Value> {
        ensure!(depth < MOST_DEPTH, "it nests more than {MOST_DEPTH} levels deep");
        let before = self.weight;
        let (value, anchor) = match event {
            Event::Alias(anchor) => {
                let (value, weight) = self.anchors.get(&anchor).cloned().context("an alias refers to itself")?;
                self.weigh(weight)?;
                ensure!(depth + depth_of(&value) < MOST_DEPTH, "it nests more than {MOST_DEPTH} levels deep");
                return Ok(value);
            }
            Event::Scalar(text, style, anchor, tag) => {
                ensure!(tag.as_ref().is_none_or(|tag| tag.suffix == "str"), "tags are not supported");
                self.weigh(text.len())?;
                (if style == TScalarStyle::Plain && tag.is_none() { plain(text) } else { text.into() }, anchor)
            }
            Event::SequenceStart(anchor, _) => {
                let mut items = Vec::new();
                while let Some(event) = Some(self.next()?).filter(|event| *event != Event::SequenceEnd) {
                    items.push(self.value(event, depth + 1)?);
                }
                (items.into(), anchor)
            }
            Event::MappingStart(anchor, _) => (self.mapping(depth)?.into(), anchor),
            _ => bail!("a value is missing"),
        };
        self.weigh(VALUE_WEIGHT)?;
        if anchor > 0 {
            self.anchors.insert(anchor, (value.clone(), self.weight - before));
            self.weigh(self.weight - before)?;
        }
        Ok(value)
    }

    fn mapping(&mut self, depth: usize) -> anyhow::Result<Map<String, Value>> {
        let (mut members, mut merged) = (Map::new(), Vec::new());
        while let Some(event) = Some(self.next()?).filter(|event| *event != Event::MappingEnd) {
            let Event::Scalar(key, ..) = event else { bail!("a key must be plain text") };
            ensure!(!members.contains_key(&key), "{key:?} is given twice");
            self.weigh(key.len())?;
            let event = self.next()?;
            match self.value(event, depth + 1)? {
                Value::Array(several) if key == "<<" => merged.extend(several),
                one if key == "<<" => merged.push(one),
                value => drop(members.insert(key, value)),
            }
        }
        for other in merged {
            let Value::Object(other) = other else { bail!("<< takes a mapping, or a list of them") };
            for (key, value) in other {
                members.entry(key).or_insert(value);
            }
        }
        Ok(members)
    }

    fn weigh(&mut self, weight: usize) -> anyhow::Result<()> {
        self.weight += weight;
        ensure!(self.weight <= MOST_WEIGHT, "the file is too large once its aliases are filled in");
        Ok(())
    }
}

fn depth_of(value: &Value) -> usize {
    let inner = value.as_array().into_iter().flatten().chain(value.as_object().into_iter().flat_map(Map::values));
    inner.map(|inner| 1 + depth_of(inner)).max().unwrap_or(0)
}

/// A number is one only as JSON would write it. So `010` is neither 8 nor 10, but text that a setting can refuse.
fn plain(text: String) -> Value {
    match text.as_str() {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "true" | "True" | "TRUE" => true.into(),
        "false" | "False" | "FALSE" => false.into(),
        _ => text.parse().map_or(Value::String(text), Value::Number),
    }
}

/// A mapping that keeps the order of its entries.
pub fn mapping<'a>(entries: impl IntoIterator<Item = (&'a str, Yaml)>) -> Yaml {
    Yaml::Hash(entries.into_iter().map(|(key, value)| (Yaml::String(key.to_owned()), value)).collect())
}

pub fn from_json(value: &Value) -> Yaml {
    match value {
        Value::Null => Yaml::Real("null".to_owned()),
        Value::Bool(truth) => Yaml::Boolean(*truth),
        // It is written as it is, and so also holds what is too large for `Integer`.
        Value::Number(number) => Yaml::Real(number.to_string()),
        Value::String(text) => Yaml::String(text.clone()),
        Value::Array(items) => Yaml::Array(items.iter().map(from_json).collect()),
        Value::Object(members) => mapping(members.iter().map(|(key, value)| (key.as_str(), from_json(value)))),
    }
}

pub fn write(document: &Yaml) -> anyhow::Result<String> {
    let mut text = String::new();
    YamlEmitter::new(&mut text).dump(document)?;
    Ok(text)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn keys_keep_their_spelling_and_anchors_can_be_merged() {
        let text = "007: &base {a: 1, b: no}\r\n1.10:\r\n  <<: *base\r\n  a: '2'\r\n  c: 010\r\n---\r\n";
        assert_eq!(
            parse(text).unwrap(),
            json!({"007": {"a": 1, "b": "no"}, "1.10": {"a": "2", "b": "no", "c": "010"}})
        );
    }

    #[test]
    fn what_is_written_reads_back_the_same() {
        let texts = ["", "1", "1e3", "null", "yes", "a: b", " a", "# a", "a\nb\n", "type = 'é'", "*", "0o17", "\u{1b}"];
        let value = json!({"texts": texts, "123": [u64::MAX, 0.5, null, true, {}, [], [{"a": [1]}]]});
        assert_eq!(parse(&write(&from_json(&value)).unwrap()).unwrap(), value);
    }

    #[test]
    fn a_file_that_is_ambiguous_or_would_grow_without_bound_is_refused() {
        let doubling: String = (1..40).map(|n| format!("k{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)).collect();
        for (text, cause) in [
            ("a: 1\nb: 2\na: 3".to_owned(), "line 3: \"a\" is given twice"),
            ("a: 1\n---\nb: 2".to_owned(), "more than one document"),
            ("a: !vault x".to_owned(), "tags"),
            ("a:\n  b: 1\n c: 2".to_owned(), "line 3: this is not YAML"),
            ("- ".repeat(10_000), "levels deep"),
            (format!("k0: &a0 {}\n{doubling}", "x".repeat(100_000)), "too large"),
        ] {
            let error = format!("{:#}", parse(&text).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }
}
