//! Evaluates a tree against one event's attributes.
//!
//! When an operand fails, the operation around it fails the same way, with the zero of its own type as its value.

use std::borrow::Cow;
use std::sync::Arc;

use weirline_record::Attributes;

use super::Expression;
use super::tree::{Operator, Step, Term};
use super::value::{ErrorKind, Failure, Outcome, Type, Value};
use crate::EvaluationError;

/// How much text the functions of one filter may build for one event. Nested `CONCAT_WS` grows exponentially.
pub const BUILT_TEXT_LIMIT_BYTES: usize = 1024 * 1024;

pub(crate) struct Evaluator<'a> {
    event: Attributes<'a>,
    built_bytes: usize,
    /// The attribute nearest to the error that is being raised.
    culprit: Option<&'a Arc<str>>,
}

impl<'a> Evaluator<'a> {
    pub(crate) fn new(event: Attributes<'a>) -> Self {
        Self { event, built_bytes: 0, culprit: None }
    }

    pub(crate) fn accepts(&mut self, expression: &'a Expression) -> Result<bool, EvaluationError> {
        let kind = match self.operand(&expression.root) {
            Ok(Value::Boolean(truth)) => return Ok(truth),
            Ok(_) => {
                self.blame(&expression.root);
                ErrorKind::CastToBoolean
            }
            Err(kind) => kind,
        };
        Err(EvaluationError { kind, attribute: self.culprit.take().cloned() })
    }

    /// The first term to be blamed for an error is the innermost.
    pub(crate) fn blame(&mut self, term: &'a Term) {
        self.culprit = self.culprit.or_else(|| term.attribute());
    }

    pub(crate) fn evaluate(&mut self, term: &'a Term) -> Outcome<'a> {
        match term {
            Term::String(text) => Ok(Value::String(Cow::Borrowed(text))),
            Term::Integer(number) => Ok(Value::Integer(*number)),
            Term::Boolean(truth) => Ok(Value::Boolean(*truth)),
            Term::Attribute(name) => match self.event.attribute(name) {
                Some(value) => Ok(value.into()),
                None => Err(Type::Boolean.failure(ErrorKind::MissingAttribute)),
            },
            Term::Exists(name) => Ok(Value::Boolean(self.event.attribute(name).is_some())),
            Term::Not(operand) => self.not(operand),
            Term::Negate(operand) => self.negate(operand).map_err(|kind| Type::Integer.failure(kind)),
            Term::Call(function, arguments) => function.call(arguments, self),
            Term::Chain(first, steps) => {
                self.chain(first, steps).map_err(|kind| steps[steps.len() - 1].result_type().failure(kind))
            }
        }
    }

    pub(crate) fn operand(&mut self, term: &'a Term) -> Result<Value<'a>, ErrorKind> {
        self.evaluate(term).map_err(|failure| failure.kind).inspect_err(|_| self.blame(term))
    }

    /// Accounts for text that a function is about to build.
    pub(crate) fn build(&mut self, bytes: usize) -> Result<(), ErrorKind> {
        self.built_bytes += bytes;
        if self.built_bytes > BUILT_TEXT_LIMIT_BYTES { Err(ErrorKind::FunctionEvaluation) } else { Ok(()) }
    }

    fn not(&mut self, operand: &'a Term) -> Outcome<'a> {
        let truth = match self.operand(operand).map_err(|kind| Type::Boolean.failure(kind))? {
            // The conformance suite makes `NOT 10` a cast error, although an integer casts to a boolean elsewhere.
            Value::Integer(_) => Err(ErrorKind::CastToBoolean),
            value => value.to_boolean(),
        };
        truth.map(|truth| Value::Boolean(!truth)).map_err(|kind| Failure { kind, value: Value::Boolean(true) })
    }

    fn negate(&mut self, operand: &'a Term) -> Result<Value<'a>, ErrorKind> {
        self.operand(operand)?.to_integer()?.checked_neg().map(Value::Integer).ok_or(ErrorKind::Math)
    }

    fn chain(&mut self, first: &'a Term, steps: &'a [Step]) -> Result<Value<'a>, ErrorKind> {
        let mut value = self.operand(first)?;
        for step in steps {
            value = match step {
                Step::Binary(operator @ (Operator::And | Operator::Or), right) => {
                    let left = value.to_boolean()?;
                    let decided = left == (*operator == Operator::Or);
                    Value::Boolean(if decided { left } else { self.condition(right)? })
                }
                Step::Binary(operator, right) => self.binary(*operator, &value, right)?,
                Step::Like { negated, pattern } => Value::Boolean(pattern.matches(&value.into_text()) != *negated),
                Step::In { negated, set } => Value::Boolean(self.contains(set, &value)? != *negated),
            };
        }
        Ok(value)
    }

    fn condition(&mut self, term: &'a Term) -> Result<bool, ErrorKind> {
        self.operand(term)?.to_boolean().inspect_err(|_| self.blame(term))
    }

    fn binary(&mut self, operator: Operator, left: &Value<'a>, right: &'a Term) -> Result<Value<'a>, ErrorKind> {
        apply(operator, left, &self.operand(right)?).inspect_err(|kind| {
            let is_left_sound = match kind {
                ErrorKind::CastToInteger => left.to_integer().is_ok(),
                ErrorKind::CastToBoolean => left.to_boolean().is_ok(),
                _ => true,
            };
            if is_left_sound {
                self.blame(right);
            }
        })
    }

    fn contains(&mut self, set: &'a [Term], value: &Value<'a>) -> Result<bool, ErrorKind> {
        for element in set {
            if self.operand(element)?.equals(value).inspect_err(|_| self.blame(element))? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

pub(crate) fn apply(operator: Operator, left: &Value<'_>, right: &Value<'_>) -> Result<Value<'static>, ErrorKind> {
    let arithmetic = |operation: fn(i32, i32) -> Option<i32>| {
        operation(left.to_integer()?, right.to_integer()?).map(Value::Integer).ok_or(ErrorKind::Math)
    };
    let truth = match operator {
        Operator::Multiply => return arithmetic(i32::checked_mul),
        Operator::Divide => return arithmetic(i32::checked_div),
        Operator::Remainder => return arithmetic(|left, right| (right != 0).then(|| left.wrapping_rem(right))),
        Operator::Add => return arithmetic(i32::checked_add),
        Operator::Subtract => return arithmetic(i32::checked_sub),
        Operator::Equal => left.equals(right)?,
        Operator::NotEqual => !left.equals(right)?,
        Operator::Less => left.to_integer()? < right.to_integer()?,
        Operator::LessOrEqual => left.to_integer()? <= right.to_integer()?,
        Operator::Greater => left.to_integer()? > right.to_integer()?,
        Operator::GreaterOrEqual => left.to_integer()? >= right.to_integer()?,
        Operator::And => left.to_boolean()? & right.to_boolean()?,
        Operator::Or => left.to_boolean()? | right.to_boolean()?,
        Operator::Xor => left.to_boolean()? ^ right.to_boolean()?,
    };
    Ok(Value::Boolean(truth))
}
