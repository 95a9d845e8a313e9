//! What is known of a SQL term's value without an event, and what casts and comparisons make of that.

use std::ops::RangeInclusive;

use super::attribute;
use super::condition::{Condition, Reason, Test, Ways};
use crate::error::quoted;
use crate::sql::Value;
use crate::sql::like::Pattern;
use crate::sql::tree::Operator;

pub(super) type Range = RangeInclusive<i64>;
pub(super) const ALL_INTEGERS: Range = i32::MIN as i64..=i32::MAX as i64;

const BRACKET_ADVICE: &str = "a condition is TRUE or FALSE, and never such a text. NOT binds most tightly, so write \
                              NOT (a = 'b') or a NOT LIKE 'b%'";

#[derive(Clone)]
pub(super) enum Estimate<'a> {
    Literal(String),
    Attribute(&'a str),
    Text(Text),
    Integer(Range),
    Boolean(Condition<'a>),
}

/// A string that a function makes.
#[derive(Clone, Copy)]
pub(super) enum Text {
    Any,
    Lower,
    Upper,
    /// Of this many characters at most.
    Short(usize),
    /// `SUBSTRING` from position 0.
    Empty,
}

impl Text {
    /// Whether it can equal or match a text that has these letters, and at least this many characters.
    fn can_hold<'a>(self, text: &str, characters: usize) -> Condition<'a> {
        let (has, shown) = (|wanted: fn(&u8) -> bool| text.as_bytes().iter().any(wanted), quoted(text));
        Condition::never(match self {
            Self::Lower if has(u8::is_ascii_uppercase) => {
                format!("LOWER gives no capital; write {shown} in lower case")
            }
            Self::Upper if has(u8::is_ascii_lowercase) => format!("UPPER gives capitals; write {shown} in upper case"),
            Self::Short(most) if characters > most => format!("{shown} is longer than the {most} characters taken"),
            Self::Empty if characters > 0 => "SUBSTRING from position 0 is empty; positions count from 1".to_owned(),
            _ => return Condition::unknown(),
        })
    }
}

impl From<Value<'_>> for Estimate<'_> {
    fn from(value: Value<'_>) -> Self {
        match value {
            Value::String(text) => Self::Literal(text.into_owned()),
            Value::Integer(number) => Self::Integer(number.into()..=number.into()),
            Value::Boolean(truth) => Self::Boolean(Condition::constant(truth)),
        }
    }
}

impl<'a> Estimate<'a> {
    /// The value, if it is the same for every event that raises no error.
    pub(super) fn constant(&self) -> Option<Value<'_>> {
        match self {
            Self::Literal(text) => Some(Value::String(text.into())),
            Self::Integer(range) => only(range).and_then(|number| number.try_into().ok()).map(Value::Integer),
            _ => None,
        }
    }

    pub(super) fn to_integer(&self) -> Result<Range, Reason> {
        match self {
            Self::Literal(text) => match text.parse::<i32>() {
                Ok(number) => Ok(number.into()..=number.into()),
                Err(_) => Err(not_an_integer(&quoted(text), text.get(4..5) == Some("-"))),
            },
            Self::Attribute(name) if !attribute::can_cast(name) => Err(not_an_integer(name, attribute::is_time(name))),
            Self::Attribute(_) | Self::Text(_) => Ok(ALL_INTEGERS),
            Self::Integer(range) => Ok(range.clone()),
            Self::Boolean(_) => Ok(0..=1),
        }
    }

    pub(super) fn into_condition(self) -> Condition<'a> {
        let refused = |what: &str| {
            let advice = "write each comparison in full, as in a = 'x' OR a = 'y', and brackets after NOT";
            Condition::failing(format!("{what} is neither TRUE nor FALSE; {advice}").into())
        };
        match self {
            Self::Boolean(condition) => condition,
            Self::Attribute(name) if !attribute::can_cast(name) => refused(name),
            _ => match self.constant() {
                Some(value) => match value.to_boolean() {
                    Ok(truth) => Condition::constant(truth),
                    Err(_) => refused(&quoted(&value.into_text())),
                },
                None => Condition::unknown(),
            },
        }
    }

    /// This value, cast to the type of `target`, against it.
    pub(super) fn equals(self, target: Self) -> Result<Condition<'a>, Reason> {
        Ok(match (&self, &target) {
            (_, Self::Boolean(_)) => self.into_condition().xor(target.into_condition()).not(),
            (_, Self::Integer(_)) => self.compare(Operator::Equal, &target)?,
            (_, Self::Literal(text)) => self.has_text(text),
            (_, Self::Text(_)) => self.constant().map_or(Condition::unknown(), |it| target.has_text(&it.into_text())),
            (_, Self::Attribute(name)) => match self.constant() {
                Some(value)
                    if attribute::is_always_string(name)
                        || (value.to_integer().is_err() && value.to_boolean().is_err()) =>
                {
                    target.has_text(&value.into_text())
                }
                _ => Condition::unknown(),
            },
        })
    }

    fn has_text(&self, text: &str) -> Condition<'a> {
        match self {
            Self::Attribute(name) => attribute::tested(name, Test::Equals(text.into())),
            Self::Text(kind) => kind.can_hold(text, text.chars().count()),
            Self::Integer(range)
                if !text.parse().is_ok_and(|it: i64| range.contains(&it) && it.to_string() == text) =>
            {
                Condition::never(format!("that number is never written {}; compare it with a number", quoted(text)))
            }
            _ => self.answers(&Test::Equals(text.into())),
        }
    }

    pub(super) fn like(&self, pattern: &'a Pattern) -> Condition<'a> {
        let source = pattern.source();
        let head = source.split(['%', '_', '\\']).next().unwrap_or_default();
        match self {
            _ if head == source => self.has_text(source),
            _ if source.bytes().all(|byte| byte == b'%') => Condition::never("every text is LIKE '%'").not(),
            Self::Attribute(name) => {
                let Condition { yes, no } = attribute::tested(name, Test::Like(pattern));
                let begins =
                    if head.is_empty() { Ways::any() } else { attribute::tested(name, Test::Prefix(head)).yes };
                Condition { yes: yes.and(&begins), no }
            }
            Self::Text(kind) => kind.can_hold(source, head.chars().count()),
            _ => self.answers(&Test::Like(pattern)),
        }
    }

    /// A test of the text of a constant or of a boolean.
    fn answers(&self, test: &Test<'_>) -> Condition<'a> {
        let passes = |text: &str| test.on(text) == Some(true);
        match self {
            Self::Boolean(condition) => match (passes("true"), passes("false")) {
                (true, true) => Condition::constant(true),
                (true, false) => condition.clone(),
                (false, true) => condition.clone().not(),
                (false, false) => Condition::never(BRACKET_ADVICE),
            },
            _ => self.constant().map_or(Condition::unknown(), |value| Condition::constant(passes(&value.into_text()))),
        }
    }

    /// An ordering, or equality, of integers.
    pub(super) fn compare(&self, operator: Operator, right: &Self) -> Result<Condition<'a>, Reason> {
        const FAR: i64 = 1 << 40;
        let (ours, theirs) = (self.to_integer()?, right.to_integer()?);
        // When the left side less the right is within one of these.
        let differing = |low: i64, high: i64| {
            if ours.end() - theirs.start() < low || ours.start() - theirs.end() > high {
                return Ways::none("the comparison is false for every value that its sides can have");
            }
            match (self, only(&theirs), right, only(&ours)) {
                (Self::Attribute(name), Some(it), ..) => Ways::given(name, Test::Within(it + low..=it + high), true),
                (.., Self::Attribute(name), Some(it)) => Ways::given(name, Test::Within(it - high..=it - low), true),
                _ => Ways::any(),
            }
        };
        let (yes, no) = match operator {
            Operator::Less => (differing(-FAR, -1), differing(0, FAR)),
            Operator::LessOrEqual => (differing(-FAR, 0), differing(1, FAR)),
            Operator::Greater => (differing(1, FAR), differing(-FAR, 0)),
            Operator::GreaterOrEqual => (differing(0, FAR), differing(-FAR, -1)),
            _ => (differing(0, 0), differing(-FAR, -1).or(differing(1, FAR))),
        };
        Ok(Condition { yes, no })
    }
}

pub(super) fn only(range: &Range) -> Option<i64> {
    (range.start() == range.end()).then_some(*range.start())
}

fn not_an_integer(what: &str, is_time: bool) -> Reason {
    let advice = match is_time {
        true => {
            "To pick a day or a month, write time LIKE '2026-01-31%'. To begin at a time, give the subscription a \
             start"
        }
        false => "Compare text with =, IN or LIKE, join it with CONCAT, and send amounts as whole numbers",
    };
    format!("{what} is not a 32-bit integer, which <, >, arithmetic and = with a number need. {advice}").into()
}
