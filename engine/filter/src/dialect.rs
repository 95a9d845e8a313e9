//! The JSON dialects of the CloudEvents Subscriptions API.
//!
//! The JSON is opened one level at a time, so the depth limit is checked before anything recurses.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use weirline_record::{Attributes, Value};

use crate::error::quoted;
use crate::sql::{Evaluator, Expression};
use crate::{Cause, DEPTH_CEILING, EvaluationError, FilterError, FilterLimits};

const DIALECTS: &str = "exact, prefix, suffix, all, any, not or sql";

type Verdict = Result<bool, EvaluationError>;

#[derive(Clone, Debug)]
pub(crate) enum Node {
    Compare { comparison: Comparison, attribute: Box<str>, text: Box<str> },
    All(Vec<Node>),
    Any(Vec<Node>),
    Not(Box<Node>),
    Sql(Expression),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Comparison {
    Exact,
    Prefix,
    Suffix,
}

impl Node {
    pub(crate) fn evaluate<'a>(&'a self, event: Attributes<'a>, evaluator: &mut Evaluator<'a>) -> Verdict {
        match self {
            Self::Compare { comparison, attribute, text } => {
                let mut digits = [0; 11];
                let value = match event.attribute(attribute) {
                    None => return Ok(false),
                    Some(Value::String(value)) => value.as_bytes(),
                    Some(Value::Boolean(true)) => b"true",
                    Some(Value::Boolean(false)) => b"false",
                    Some(Value::Integer(value)) => decimal(value, &mut digits),
                };
                Ok(match comparison {
                    Comparison::Exact => value == text.as_bytes(),
                    Comparison::Prefix => value.starts_with(text.as_bytes()),
                    Comparison::Suffix => value.ends_with(text.as_bytes()),
                })
            }
            Self::All(nodes) => until(false, nodes, event, evaluator),
            Self::Any(nodes) => until(true, nodes, event, evaluator),
            Self::Not(node) => Ok(node.evaluate(event, evaluator) != Ok(true)),
            Self::Sql(expression) => evaluator.accepts(expression),
        }
    }
}

/// Looks for a node that gives the `deciding` answer. An error counts only if there is none, for only then did it matter.
pub(crate) fn until<'a>(
    deciding: bool,
    nodes: &'a [Node],
    event: Attributes<'a>,
    evaluator: &mut Evaluator<'a>,
) -> Verdict {
    let mut verdict = Ok(!deciding);
    for node in nodes {
        match node.evaluate(event, evaluator) {
            Ok(answer) if answer == deciding => return Ok(deciding),
            Ok(_) => {}
            failure => verdict = verdict.and(failure),
        }
    }
    verdict
}

/// An integer's canonical text, without allocating.
fn decimal(value: i32, buffer: &mut [u8; 11]) -> &[u8] {
    let mut start = buffer.len();
    let mut rest = value.unsigned_abs();
    loop {
        start -= 1;
        buffer[start] = b'0' + (rest % 10) as u8;
        rest /= 10;
        if rest == 0 {
            break;
        }
    }
    if value < 0 {
        start -= 1;
        buffer[start] = b'-';
    }
    &buffer[start..]
}

pub(crate) fn compile(json: &str, limits: &FilterLimits) -> Result<Vec<Node>, FilterError> {
    let root = Place { path: "filters".to_owned(), depth: 0, depth_limit: limits.depth.min(DEPTH_CEILING) };
    if json.len() > limits.bytes {
        return Err(root.refuse(Cause::TooLarge { bytes: json.len(), limit: limits.bytes }));
    }
    let value = serde_json::from_str(json).map_err(|error| root.misshapen(format!("not valid JSON: {error}")))?;
    list(value, &root)
}

/// Where in the JSON the compiler is.
struct Place {
    path: String,
    depth: usize,
    depth_limit: usize,
}

impl Place {
    fn step(&self, step: fmt::Arguments<'_>) -> Self {
        Self { path: format!("{}{step}", self.path), ..*self }
    }

    fn refuse(&self, cause: Cause) -> FilterError {
        FilterError { path: self.path.clone(), column: None, cause }
    }

    fn misshapen(&self, message: impl Into<String>) -> FilterError {
        self.refuse(Cause::Shape(message.into()))
    }

    fn read<'a, T: Deserialize<'a>>(&self, value: &'a RawValue, expected: &str) -> Result<T, FilterError> {
        serde_json::from_str(value.get()).map_err(|_| {
            let found = match value.get().as_bytes().first() {
                Some(b'{') => "an object",
                Some(b'[') => "a list",
                Some(b'"') => "a string",
                Some(b't' | b'f') => "a boolean",
                Some(b'n') => "null",
                _ => "a number",
            };
            // The text is well-formed JSON, so the right kind of value fails only on half a surrogate pair.
            let found = if expected.starts_with(found) { "an escape that is no Unicode character" } else { found };
            self.misshapen(format!("expected {expected}, found {found}"))
        })
    }
}

fn list(value: &RawValue, place: &Place) -> Result<Vec<Node>, FilterError> {
    let entries: Vec<&RawValue> = place.read(value, "a list of filters")?;
    let mut nodes = Vec::with_capacity(entries.len());
    for (index, entry) in entries.into_iter().enumerate() {
        nodes.push(node(entry, &place.step(format_args!("[{index}]")))?);
    }
    Ok(nodes)
}

fn node(value: &RawValue, place: &Place) -> Result<Node, FilterError> {
    if place.depth >= place.depth_limit {
        return Err(place.refuse(Cause::TooDeep { limit: place.depth_limit }));
    }
    let (dialect, value) = only_member(value, place)?;
    let inner = Place { depth: place.depth + 1, ..place.step(format_args!(".{dialect}")) };
    match dialect.as_str() {
        "exact" => comparisons(Comparison::Exact, value, &inner),
        "prefix" => comparisons(Comparison::Prefix, value, &inner),
        "suffix" => comparisons(Comparison::Suffix, value, &inner),
        "all" => filled_list(value, &inner).map(Node::All),
        "any" => filled_list(value, &inner).map(Node::Any),
        "not" => node(value, &inner).map(|node| Node::Not(Box::new(node))),
        "sql" => sql(value, &inner),
        _ => Err(place.misshapen(format!("unknown dialect {}; use {DIALECTS}", quoted(&dialect)))),
    }
}

fn only_member<'a>(value: &'a RawValue, place: &Place) -> Result<(String, &'a RawValue), FilterError> {
    let Members(mut members) = place.read(value, "an object that names one dialect")?;
    match members.pop() {
        Some(member) if members.is_empty() => Ok(member),
        Some(_) => Err(place.misshapen("a filter has exactly one dialect; join several with \"all\" or \"any\"")),
        None => Err(place.misshapen(format!("a filter needs a dialect: {DIALECTS}"))),
    }
}

fn filled_list(value: &RawValue, place: &Place) -> Result<Vec<Node>, FilterError> {
    let nodes = list(value, place)?;
    if nodes.is_empty() { Err(place.misshapen("needs at least one filter")) } else { Ok(nodes) }
}

fn sql(value: &RawValue, place: &Place) -> Result<Node, FilterError> {
    let text: String = place.read(value, "a string of CloudEvents SQL")?;
    Expression::compile_nested(&text, place.depth, place.depth_limit).map(Node::Sql).map_err(|error| FilterError {
        path: place.path.clone(),
        column: Some(error.column),
        cause: error.cause,
    })
}

fn comparisons(comparison: Comparison, value: &RawValue, place: &Place) -> Result<Node, FilterError> {
    let Members(members) = place.read(value, "an object of attribute names and strings")?;
    let mut seen = std::collections::BTreeSet::new();
    let mut nodes = Vec::with_capacity(members.len());
    for (name, value) in members {
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            let message = format!("{} is not an attribute name, which has only letters and digits", quoted(&name));
            return Err(place.misshapen(message));
        }
        let place = place.step(format_args!(".{name}"));
        let attribute = name.to_ascii_lowercase();
        if !seen.insert(attribute.clone()) {
            return Err(place.misshapen("the attribute is named twice; use \"any\" to allow several values"));
        }
        let text: String = place.read(value, "a string")?;
        if text.is_empty() {
            return Err(place.misshapen("the string must not be empty"));
        }
        nodes.push(Node::Compare { comparison, attribute: attribute.into(), text: text.into() });
    }
    match nodes.len() {
        0 => Err(place.misshapen("needs at least one attribute")),
        1 => Ok(nodes.remove(0)),
        _ => Ok(Node::All(nodes)),
    }
}

/// An object's members, unparsed. A map would hide a repeated name.
struct Members<'a>(Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}
