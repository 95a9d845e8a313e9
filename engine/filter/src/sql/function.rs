//! The built-in functions. Positions and lengths count characters, and a part of a borrowed string stays borrowed.

use std::borrow::Cow;
use std::ops::{Range, RangeInclusive};

use super::evaluate::Evaluator;
use super::tree::Term;
use super::value::{ErrorKind, Failure, Outcome, Type, Value};
use crate::error::quoted;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Function {
    Abs,
    Bool,
    Concat,
    ConcatWithSeparator,
    Int,
    Left,
    Length,
    Lower,
    Right,
    String,
    Substring,
    Trim,
    Upper,
}

const FUNCTIONS: [(&str, Function, RangeInclusive<usize>); 13] = [
    ("ABS", Function::Abs, 1..=1),
    ("BOOL", Function::Bool, 1..=1),
    ("CONCAT", Function::Concat, 0..=usize::MAX),
    ("CONCAT_WS", Function::ConcatWithSeparator, 1..=usize::MAX),
    ("INT", Function::Int, 1..=1),
    ("LEFT", Function::Left, 2..=2),
    ("LENGTH", Function::Length, 1..=1),
    ("LOWER", Function::Lower, 1..=1),
    ("RIGHT", Function::Right, 2..=2),
    ("STRING", Function::String, 1..=1),
    ("SUBSTRING", Function::Substring, 2..=3),
    ("TRIM", Function::Trim, 1..=1),
    ("UPPER", Function::Upper, 1..=1),
];

impl Function {
    /// The function with this name and number of arguments, or a message that says why there is none.
    pub(crate) fn find(name: &str, arguments: usize) -> Result<Self, String> {
        let Some((name, function, arity)) = FUNCTIONS.into_iter().find(|(known, ..)| known.eq_ignore_ascii_case(name))
        else {
            let known = FUNCTIONS.map(|(name, ..)| name).join(", ");
            return Err(format!("unknown function {}; the functions are {known}", quoted(name)));
        };
        if arity.contains(&arguments) {
            return Ok(function);
        }
        let wanted = match arity.into_inner() {
            (1, 1) => "1 argument".to_owned(),
            (least, usize::MAX) => format!("{least} or more arguments"),
            (least, most) if least == most => format!("{least} arguments"),
            (least, most) => format!("{least} or {most} arguments"),
        };
        Err(format!("{name} takes {wanted}, not {arguments}"))
    }

    /// `arguments` has a length that [`Function::find`] accepted.
    pub(crate) fn call<'a>(self, arguments: &'a [Term], evaluator: &mut Evaluator<'a>) -> Outcome<'a> {
        let result_type = match self {
            Self::Abs | Self::Int | Self::Length => Type::Integer,
            Self::Bool => Type::Boolean,
            _ => Type::String,
        };
        let outcome = match self {
            Self::Concat | Self::ConcatWithSeparator => self.concatenate(arguments, evaluator).map(Ok),
            _ => self.call_fixed(arguments, evaluator),
        };
        outcome.unwrap_or_else(|kind| Err(result_type.failure(kind)))
    }

    fn concatenate<'a>(self, arguments: &'a [Term], evaluator: &mut Evaluator<'a>) -> Result<Value<'a>, ErrorKind> {
        let (separator, parts) = match self {
            Self::ConcatWithSeparator => (evaluator.operand(&arguments[0])?.into_text(), &arguments[1..]),
            _ => (Cow::Borrowed(""), arguments),
        };
        let mut joined = String::new();
        for (index, part) in parts.iter().enumerate() {
            let part = evaluator.operand(part)?.into_text();
            let separator = if index == 0 { "" } else { &separator };
            evaluator.build(separator.len() + part.len())?;
            joined.extend([separator, &part]);
        }
        Ok(Value::String(Cow::Owned(joined)))
    }

    /// Every argument after the first is an integer. Evaluating them here keeps the frames that recurse small.
    fn call_fixed<'a>(self, arguments: &'a [Term], evaluator: &mut Evaluator<'a>) -> Result<Outcome<'a>, ErrorKind> {
        let first = evaluator.operand(&arguments[0])?;
        let mut numbers = [0, i32::MAX];
        for (number, argument) in numbers.iter_mut().zip(&arguments[1..]) {
            *number = evaluator.operand(argument)?.to_integer().inspect_err(|_| evaluator.blame(argument))?;
        }
        self.apply(first, numbers, evaluator)
    }

    /// The outer error takes the zero of the result type; the inner one has a value of its own.
    fn apply<'a>(
        self,
        first: Value<'a>,
        [number, length]: [i32; 2],
        evaluator: &mut Evaluator<'a>,
    ) -> Result<Outcome<'a>, ErrorKind> {
        let count = number.unsigned_abs() as usize;
        let text = match self {
            Self::Abs => {
                let overflow = Failure { kind: ErrorKind::Math, value: Value::Integer(i32::MAX) };
                return Ok(first.to_integer()?.checked_abs().map(Value::Integer).ok_or(overflow));
            }
            Self::Bool => return Ok(Ok(Value::Boolean(first.to_boolean()?))),
            Self::Int => return Ok(Ok(Value::Integer(first.to_integer()?))),
            Self::Length => {
                let length = first.into_text().chars().count().try_into().map_err(|_| ErrorKind::Math)?;
                return Ok(Ok(Value::Integer(length)));
            }
            Self::Left | Self::Right if number < 0 => {
                let value = Value::String(first.into_text());
                return Ok(Err(Failure { kind: ErrorKind::FunctionEvaluation, value }));
            }
            Self::Left => part(first, |text| Ok(0..after_characters(text, count)))?,
            Self::Right => part(first, |text| Ok(before_last_characters(text, count).unwrap_or(0)..text.len()))?,
            Self::Substring => part(first, |text| substring(text, number, length))?,
            Self::Trim => part(first, |text| {
                let start = text.len() - text.trim_start().len();
                Ok(start..start + text.trim().len())
            })?,
            Self::Lower => change_case(first, u8::is_ascii_uppercase, str::to_lowercase, evaluator)?,
            Self::Upper => change_case(first, u8::is_ascii_lowercase, str::to_uppercase, evaluator)?,
            Self::String | Self::Concat | Self::ConcatWithSeparator => first.into_text(),
        };
        Ok(Ok(Value::String(text)))
    }
}

fn part<'a>(
    value: Value<'a>,
    choose: impl FnOnce(&str) -> Result<Range<usize>, ErrorKind>,
) -> Result<Cow<'a, str>, ErrorKind> {
    let text = value.into_text();
    let range = choose(&text)?;
    Ok(match text {
        Cow::Borrowed(text) => Cow::Borrowed(&text[range]),
        Cow::Owned(mut text) => {
            text.truncate(range.end);
            text.drain(..range.start);
            Cow::Owned(text)
        }
    })
}

fn after_characters(text: &str, count: usize) -> usize {
    text.char_indices().nth(count).map_or(text.len(), |(index, _)| index)
}

/// `None` if the text is shorter than `count`.
fn before_last_characters(text: &str, count: usize) -> Option<usize> {
    match count {
        0 => Some(text.len()),
        _ => text.char_indices().nth_back(count - 1).map(|(index, _)| index),
    }
}

fn substring(text: &str, position: i32, length: i32) -> Result<Range<usize>, ErrorKind> {
    let length = usize::try_from(length).map_err(|_| ErrorKind::FunctionEvaluation)?;
    let distance = position.unsigned_abs() as usize;
    let start = match position {
        1.. => text.char_indices().nth(distance - 1).map(|(index, _)| index),
        _ => before_last_characters(text, distance),
    };
    let start = start.ok_or(ErrorKind::FunctionEvaluation)?;
    Ok(start..start + after_characters(&text[start..], length))
}

fn change_case<'a>(
    value: Value<'a>,
    changes: fn(&u8) -> bool,
    change: fn(&str) -> String,
    evaluator: &mut Evaluator<'a>,
) -> Result<Cow<'a, str>, ErrorKind> {
    let text = value.into_text();
    if text.bytes().all(|byte| byte.is_ascii() && !changes(&byte)) {
        return Ok(text);
    }
    evaluator.build(text.len())?;
    Ok(Cow::Owned(change(&text)))
}
