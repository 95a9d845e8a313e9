//! JSON Schemas for events' data. Tenants write both the schemas and the data, so every cost has a bound.
//!
//! `outline` refuses a schema that reaches outside itself or multiplies its work. `meter` stops a check that has used up
//! its steps. `compatibility` says whether a new version takes all that the old one took.

#![forbid(unsafe_code)]

mod compatibility;
mod meter;
mod outline;

use jsonschema::{PatternOptions, ValidationError, Validator};
use serde_json::Value;

pub use self::compatibility::{Incompatible, check_compatible};
use self::meter::{Costs, Metered, Visited};
use self::outline::Outline;

/// The most that a compiled pattern may take. Matching costs at worst that much for each byte.
const SMALL_PATTERN_BYTES: usize = 32 << 10;
const LARGE_PATTERN_BYTES: usize = 512 << 10;
/// To name a fault under `anyOf` the validator gathers every fault below it, each with a path and a part of the schema.
const MOST_ERRORS: usize = 1024;
const ERROR_BYTES: usize = 64 << 20;
/// Compiling and comparing recurse along a schema's references.
const STACK_BYTES: usize = 64 << 20;
const EXCERPT_BYTES: usize = 300;

/// Why a text cannot be used as a schema.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidSchema(String);

/// Why data is refused. It shows no value of the data, which must stay out of logs.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("it is not JSON: {0}")]
    NotJson(String),
    /// `path` points into the data, and `rule` into the schema.
    #[error("at {}: {message} (rule #{rule})", if path.is_empty() { "its top level" } else { path.as_str() })]
    Rule { path: String, rule: String, message: String },
    /// The steps were enough to refuse it, but not to say why; or it has too many faults.
    #[error("it does not match, in too many ways to name one")]
    Unexplained,
    /// Nothing is known of the data: the check was stopped.
    #[error("checking it takes too many steps")]
    TooCostly,
}

pub struct CompiledSchema {
    validator: Validator<Metered>,
    costs: Costs,
    memory_bytes: usize,
    text_bytes: usize,
}

impl CompiledSchema {
    /// It can take a good part of a second, so keep it off a core.
    pub fn new(text: &str) -> Result<CompiledSchema, InvalidSchema> {
        let too_complex = || Err(InvalidSchema("it is too complex to compile".to_owned()));
        on_large_stack(|| CompiledSchema::compile(text)).unwrap_or_else(too_complex)
    }

    fn compile(text: &str) -> Result<CompiledSchema, InvalidSchema> {
        let schema = parse(text)?;
        let outline = Outline::of(&schema)?;
        let build = |pattern_bytes: usize| {
            let patterns = PatternOptions::regex().size_limit(pattern_bytes).dfa_size_limit(pattern_bytes);
            let options = jsonschema::options_for::<Metered>().offline().with_pattern_options(patterns);
            // That format would compile a pattern of the publisher's for each event.
            let built = options.with_format("regex", |_: &str| true).build(&schema);
            built.map(|validator| (validator, pattern_bytes)).map_err(|error| describe_invalid(&error))
        };
        let (validator, pattern_bytes) = build(SMALL_PATTERN_BYTES).or_else(|_| build(LARGE_PATTERN_BYTES))?;
        let costs = Costs::of(&outline, pattern_bytes == LARGE_PATTERN_BYTES);
        let memory_bytes = 32 * text.len() + 2 * pattern_bytes * outline.patterns;
        Ok(CompiledSchema { validator, costs, memory_bytes, text_bytes: text.len() })
    }

    /// Whether its steps are short enough to be taken on a core. A large pattern's are not.
    pub fn is_quick(&self) -> bool {
        !self.costs.has_large_patterns
    }

    /// About the most that it takes.
    pub fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    /// Checks JSON text, and takes the steps that this cost out of `steps`. A step is about one value looked at.
    pub fn check(&self, data: &[u8], steps: &mut u64) -> Result<(), Violation> {
        let value: Value = serde_json::from_slice(data).map_err(|error| Violation::NotJson(error.to_string()))?;
        let is_valid = || self.validator.is_valid(Visited(&value));
        if meter::run(self.costs, steps, usize::MAX, is_valid).ok_or(Violation::TooCostly)? {
            return Ok(());
        }
        let explain = || {
            let error = self.validator.validate(Visited(&value)).err()?;
            let (path, rule) = (excerpt(error.instance_path()), excerpt(error.schema_path()));
            Some(Violation::Rule { path, rule, message: excerpt(error.masked()) })
        };
        let errors = (ERROR_BYTES / (data.len() + 8 * self.text_bytes)).clamp(1, MOST_ERRORS);
        Err(meter::run(self.costs, steps, errors, explain).flatten().unwrap_or(Violation::Unexplained))
    }
}

/// Whether two texts are the same JSON, however they are laid out.
pub fn is_same(one: &str, other: &str) -> bool {
    matches!((parse(one), parse(other)), (Ok(one), Ok(other)) if one == other)
}

fn parse(text: &str) -> Result<Value, InvalidSchema> {
    match serde_json::from_str(text) {
        Ok(schema @ (Value::Object(_) | Value::Bool(_))) => Ok(schema),
        Ok(_) => Err(InvalidSchema("it must be a JSON object, true or false".to_owned())),
        Err(error) => Err(InvalidSchema(format!("it is not JSON: {error}"))),
    }
}

fn describe_invalid(error: &ValidationError<'_>) -> InvalidSchema {
    // A pattern's error has its place in the other field.
    let is_in_pattern = error.instance_path().as_str().is_empty() && error.kind().keyword() == "format";
    let place = excerpt(if is_in_pattern { error.schema_path() } else { error.instance_path() });
    let advice = match error.kind().keyword() {
        "format" => "; a pattern can have no look-around or back-reference, and must compile to 512 KiB at most",
        _ => "",
    };
    InvalidSchema(format!("at #{place}: {}{advice}", excerpt(error)))
}

/// A user's text, short and on one line.
fn excerpt(text: impl std::fmt::Display) -> String {
    let text = text.to_string();
    let start = &text[..text.floor_char_boundary(EXCERPT_BYTES)];
    start.replace(char::is_control, " ") + if start.len() < text.len() { "..." } else { "" }
}

/// `None` if `work` panics.
fn on_large_stack<T: Send>(work: impl FnOnce() -> T + Send) -> Option<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("weirline-schema".to_owned()).stack_size(STACK_BYTES);
        thread.spawn_scoped(scope, work).ok()?.join().ok()
    })
}
