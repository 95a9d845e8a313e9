//! What must hold of an event for a condition to be true, or to be false.

use std::ops::RangeInclusive;
use std::rc::Rc;

use crate::error::quoted;
use crate::sql::like::Pattern;

// Past these the check forgets facts, which keeps its time linear in the filter's size.
const MOST_WAYS: usize = 16;
const MOST_FACTS: usize = 8;
const LONGEST_TEXT_BYTES: usize = 256;

/// Why something cannot happen, and what to write instead.
pub(super) type Reason = Rc<str>;

/// A question about an attribute's text.
#[derive(Clone)]
pub(super) enum Test<'a> {
    Exists,
    Equals(Rc<str>),
    Prefix(&'a str),
    Suffix(&'a str),
    Like(&'a Pattern),
    /// After a cast to an integer.
    Within(RangeInclusive<i64>),
}

impl Test<'_> {
    /// `None` if the test raises an error.
    pub(super) fn on(&self, text: &str) -> Option<bool> {
        Some(match self {
            Self::Exists => true,
            Self::Equals(wanted) => text == &**wanted,
            Self::Prefix(prefix) => text.starts_with(prefix),
            Self::Suffix(suffix) => text.ends_with(suffix),
            Self::Like(pattern) => pattern.matches(text),
            // The text may be that of a boolean, which casts.
            Self::Within(range) => range.contains(&text.parse().or(text.parse::<bool>().map(i64::from)).ok()?),
        })
    }

    fn text(&self) -> &str {
        match self {
            Self::Exists | Self::Within(_) => "",
            Self::Equals(text) => text,
            Self::Prefix(text) | Self::Suffix(text) => text,
            Self::Like(pattern) => pattern.source(),
        }
    }
}

/// The answer to a test. Each fact but a denied `Exists` also says that the attribute is there.
#[derive(Clone)]
struct Fact<'a> {
    attribute: &'a str,
    test: Test<'a>,
    holds: bool,
}

impl Fact<'_> {
    fn excludes(&self, other: &Self) -> bool {
        use Test::{Equals, Exists, Like, Prefix, Suffix, Within};
        match (&self.test, self.holds, &other.test, other.holds) {
            (Exists, false, Exists, false) => false,
            (Exists, false, ..) => true,
            (_, _, Exists, _) => false,
            (Equals(text), true, test, holds) => test.on(text) != Some(holds),
            (Prefix(one), true, Prefix(other), true) => !one.starts_with(other) && !other.starts_with(one),
            (Suffix(one), true, Suffix(other), true) => !one.ends_with(other) && !other.ends_with(one),
            (Prefix(text), true, test @ Prefix(_), false) | (Suffix(text), true, test @ Suffix(_), false) => {
                test.on(text) == Some(true)
            }
            (Like(one), true, Like(other), false) => one.source() == other.source(),
            (Within(one), true, Within(other), true) => one.end() < other.start(),
            (Within(one), true, Within(other), false) => other.contains(one.start()) && other.contains(one.end()),
            _ => false,
        }
    }
}

/// Something happens only if all the facts of one of these lists hold.
#[derive(Clone)]
pub(super) struct Ways<'a>(Result<Vec<Vec<Fact<'a>>>, Reason>);

impl<'a> Ways<'a> {
    pub(super) fn any() -> Self {
        Self(Ok(vec![Vec::new()]))
    }

    pub(super) fn none(reason: impl Into<Reason>) -> Self {
        Self(Err(reason.into()))
    }

    pub(super) fn given(attribute: &'a str, test: Test<'a>, holds: bool) -> Self {
        match test.text().len() {
            ..=LONGEST_TEXT_BYTES => Self(Ok(vec![vec![Fact { attribute, test, holds }]])),
            _ => Self::any(),
        }
    }

    pub(super) fn why_none(&self) -> Option<&str> {
        self.0.as_ref().err().map(|reason| &**reason)
    }

    pub(super) fn or(self, other: Self) -> Self {
        match (self.0, other.0) {
            (Ok(ours), Ok(theirs)) if ours.len() + theirs.len() > MOST_WAYS => Self::any(),
            (Ok(mut ours), Ok(theirs)) => {
                ours.extend(theirs);
                Self(Ok(ours))
            }
            (Ok(ways), Err(_)) | (Err(_), Ok(ways)) => Self(Ok(ways)),
            // Of two reasons the longer one has more to say.
            (Err(ours), Err(theirs)) => Self(Err(if theirs.len() > ours.len() { theirs } else { ours })),
        }
    }

    pub(super) fn and(&self, other: &Self) -> Self {
        let (ours, theirs) = match (&self.0, &other.0) {
            (Err(reason), _) | (_, Err(reason)) => return Self::none(reason.clone()),
            (Ok(ours), Ok(theirs)) if ours.len() * theirs.len() > MOST_WAYS => return self.clone(),
            (Ok(ours), Ok(theirs)) => (ours, theirs),
        };
        let (mut ways, mut contested) = (Vec::new(), "");
        for (ours, theirs) in ours.iter().flat_map(|ours| theirs.iter().map(move |theirs| (ours, theirs))) {
            match contradiction(ours, theirs) {
                Some(attribute) => contested = attribute,
                None => ways.push(ours.iter().chain(theirs).take(MOST_FACTS).cloned().collect()),
            }
        }
        if ways.is_empty() {
            return Self::none(format!(
                "the conditions on {} exclude each other, and all must hold; to allow either, use OR, IN or \"any\"",
                quoted(contested)
            ));
        }
        Self(Ok(ways))
    }
}

fn contradiction<'a>(ours: &[Fact<'a>], theirs: &[Fact<'a>]) -> Option<&'a str> {
    let clash =
        |one: &Fact, other: &Fact| one.attribute == other.attribute && (one.excludes(other) || other.excludes(one));
    ours.iter().find(|one| theirs.iter().any(|other| clash(one, other))).map(|fact| fact.attribute)
}

/// What is in neither part is an error.
#[derive(Clone)]
pub(super) struct Condition<'a> {
    pub yes: Ways<'a>,
    pub no: Ways<'a>,
}

impl Condition<'_> {
    pub(super) fn unknown() -> Self {
        Self { yes: Ways::any(), no: Ways::any() }
    }

    pub(super) fn never(reason: impl Into<Reason>) -> Self {
        Self { yes: Ways::none(reason), no: Ways::any() }
    }

    pub(super) fn failing(reason: Reason) -> Self {
        Self { yes: Ways::none(reason.clone()), no: Ways::none(reason) }
    }

    pub(super) fn constant(truth: bool) -> Self {
        let never = Self::never("it is false whatever the event; test an attribute");
        if truth { never.not() } else { never }
    }

    pub(super) fn not(self) -> Self {
        Self { yes: self.no, no: self.yes }
    }

    /// The right side is reached only if the left is true.
    pub(super) fn and(self, right: Self) -> Self {
        Self { yes: self.yes.and(&right.yes), no: self.no.or(self.yes.and(&right.no)) }
    }

    pub(super) fn or(self, right: Self) -> Self {
        self.not().and(right.not()).not()
    }

    pub(super) fn xor(self, right: Self) -> Self {
        Self {
            yes: self.yes.and(&right.no).or(self.no.and(&right.yes)),
            no: self.yes.and(&right.yes).or(self.no.and(&right.no)),
        }
    }
}
