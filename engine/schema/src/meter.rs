//! Counting the steps of a check. The validator sees the data only through [`Visited`], which charges for each look.
//!
//! The validator cannot be told to stop, so a check that has run out unwinds.
//! That passes through no code but the validator's, and runs no panic hook.

use std::borrow::Cow;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use jsonschema::JsonType;
use jsonschema::json::{Array, Json, Node, NodeIdentity, Object, SerdeJson, cmp, unique};
use serde_json::{Map, Number, Value};

use crate::outline::Outline;

/// Half of the smallest stack that a check runs on.
const STACK_BYTES: usize = 1 << 20;
/// A pattern's worst case on a longer string is too long for a core.
const SHORT_STRING_BYTES: u64 = 4096;

/// What the looks at the data cost under one schema.
#[derive(Clone, Copy, Default)]
pub(crate) struct Costs {
    /// For each value, since some subschemas take time without a look.
    value: u64,
    has_patterns: bool,
    pub has_large_patterns: bool,
    name_patterns: u64,
}

impl Costs {
    pub fn of(outline: &Outline<'_>, has_large_patterns: bool) -> Costs {
        let (has_patterns, name_patterns) = (outline.patterns > 0, outline.name_patterns as u64);
        Costs { value: 1 + outline.most_applied / 16, has_patterns, has_large_patterns, name_patterns }
    }

    fn of_string(self, text: &str) -> u64 {
        let bytes = text.len() as u64;
        1 + match bytes {
            _ if self.has_large_patterns => bytes * (bytes / 64).max(64),
            _ if !self.has_patterns => bytes / 8,
            ..=SHORT_STRING_BYTES => bytes * 4,
            _ => bytes * 64,
        }
    }
}

thread_local! {
    static STEPS: Cell<u64> = const { Cell::new(0) };
    static ERRORS: Cell<usize> = const { Cell::new(0) };
    /// With the place of the stack when the check began.
    static CHECK: Cell<(Costs, usize)> = Cell::default();
}

fn stack_place() -> usize {
    let marker = 0u8;
    std::ptr::from_ref(std::hint::black_box(&marker)).addr()
}

/// The result of `check`, unless it takes more than `steps` or makes more than `errors`.
pub(crate) fn run<T>(costs: Costs, steps: &mut u64, errors: usize, check: impl FnOnce() -> T) -> Option<T> {
    STEPS.set(*steps);
    ERRORS.set(errors);
    CHECK.set((costs, stack_place()));
    let result = catch_unwind(AssertUnwindSafe(check)).ok();
    *steps = STEPS.get();
    result
}

fn spend(steps: u64) {
    let left = STEPS.get().checked_sub(steps);
    STEPS.set(left.unwrap_or(0));
    if left.is_none() {
        resume_unwind(Box::new(()));
    }
}

fn costs() -> Costs {
    CHECK.get().0
}

/// For work on all of a value.
fn spend_on_whole(value: &Value) {
    spend(2 + value.as_str().map_or(0, |text| text.len() as u64 / 16));
    value.as_array().into_iter().flatten().for_each(spend_on_whole);
    for (name, member) in value.as_object().into_iter().flatten() {
        spend(2 + name.len() as u64 / 16);
        spend_on_whole(member);
    }
}

fn enter(value: &Value) -> Visited<'_> {
    let (costs, stack_start) = CHECK.get();
    if stack_start.abs_diff(stack_place()) > STACK_BYTES {
        resume_unwind(Box::new(()));
    }
    spend(costs.value);
    Visited(value)
}

pub(crate) struct Metered;

impl Json for Metered {
    type Node<'a> = Visited<'a>;
    type PreparedKey = String;
    type StringBuffer = ();

    const KEYS_PER_LOOKUP: usize = SerdeJson::KEYS_PER_LOOKUP;
    const SORTED_MEMBERS: bool = SerdeJson::SORTED_MEMBERS;
    const ACYCLIC: bool = true;

    fn prepare_key(key: &str) -> String {
        key.to_owned()
    }

    fn with_string_node<T>(_: &mut (), string: &str, f: impl FnOnce(Visited<'_>) -> T) -> T {
        f(enter(&Value::from(string)))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Visited<'a>(pub &'a Value);

impl<'a> Visited<'a> {
    fn look(&self) -> &'a Value {
        spend(1);
        self.0
    }
}

impl<'a> Node<'a, Metered> for Visited<'a> {
    type Object = Members<'a>;
    type Array = Items<'a>;
    type Number = &'a Number;

    fn as_object(&self) -> Option<Members<'a>> {
        self.look().as_object().map(Members)
    }

    fn as_array(&self) -> Option<Items<'a>> {
        self.look().as_array().map(|items| Items(items))
    }

    fn as_string(&self) -> Option<Cow<'a, str>> {
        self.look().as_str().inspect(|text| spend(costs().of_string(text))).map(Cow::Borrowed)
    }

    fn as_number(&self) -> Option<&'a Number> {
        self.look().as_number()
    }

    fn as_boolean(&self) -> Option<bool> {
        self.look().as_bool()
    }

    fn is_null(&self) -> bool {
        self.look().is_null()
    }

    fn json_type(&self) -> JsonType {
        <&Value as Node<'a, SerdeJson>>::json_type(&self.look())
    }

    fn string_length(&self) -> Option<u64> {
        let text = self.look().as_str()?;
        spend(text.len() as u64 / 64);
        Some(text.chars().count() as u64)
    }

    fn equals_value(&self, expected: &Value) -> bool {
        spend_on_whole(expected);
        cmp::equal(self.0, expected)
    }

    fn to_value(&self) -> Cow<'a, Value> {
        // Only an error asks for this, and it may keep a copy.
        ERRORS.set(ERRORS.get().checked_sub(1).unwrap_or_else(|| resume_unwind(Box::new(()))));
        spend_on_whole(self.0);
        Cow::Borrowed(self.0)
    }

    fn identity(&self) -> Option<NodeIdentity> {
        Some(NodeIdentity::new(std::ptr::from_ref(self.0).addr()))
    }
}

pub(crate) struct Members<'a>(&'a Map<String, Value>);

type Member<'a> = (&'a String, &'a Value);

fn enter_member((name, value): Member<'_>) -> (&str, Visited<'_>) {
    spend(costs().name_patterns * costs().of_string(name) + name.len() as u64 / 64);
    (name.as_str(), enter(value))
}

impl<'a> Object<'a, Metered> for Members<'a> {
    type Node = Visited<'a>;
    type MemberName = &'a str;
    type MembersIter = std::iter::Map<serde_json::map::Iter<'a>, fn(Member<'a>) -> (&'a str, Visited<'a>)>;

    fn len(&self) -> usize {
        self.0.len()
    }

    fn get(&self, key: &String) -> Option<Visited<'a>> {
        spend(1);
        self.0.get(key).map(enter)
    }

    fn members(&self) -> Self::MembersIter {
        self.0.iter().map(enter_member as fn(Member<'a>) -> (&'a str, Visited<'a>))
    }
}

pub(crate) struct Items<'a>(&'a [Value]);

impl<'a> Array<'a, Metered> for Items<'a> {
    type Node = Visited<'a>;
    type ElementsIter = std::iter::Map<std::slice::Iter<'a, Value>, fn(&'a Value) -> Visited<'a>>;

    fn len(&self) -> usize {
        self.0.len()
    }

    fn elements(&self) -> Self::ElementsIter {
        self.0.iter().map(enter as fn(&'a Value) -> Visited<'a>)
    }

    fn is_unique(&self) -> bool {
        // Large integers that round to one float have one hash, and are then compared each with each.
        let alike = self.0.iter().filter(|item| has_large_integer(item)).count() as u64;
        spend(alike * alike);
        self.0.iter().for_each(spend_on_whole);
        unique::is_unique(self.0)
    }
}

fn has_large_integer(value: &Value) -> bool {
    match value {
        Value::Number(number) => number.as_i128().is_some_and(|integer| integer.unsigned_abs() > 1 << 53),
        Value::Array(items) => items.iter().any(has_large_integer),
        Value::Object(members) => members.values().any(has_large_integer),
        _ => false,
    }
}
