//! Follows a SQL expression as the evaluator does, with estimates in place of values.

use weirline_record::{EventBuilder, Limits};

use super::attribute;
use super::condition::{Condition, Reason, Ways};
use super::estimate::{ALL_INTEGERS, Estimate, Text, only};
use crate::sql::evaluate::apply;
use crate::sql::function::Function;
use crate::sql::tree::{Operator, Step, Term};
use crate::sql::{Evaluator, Expression, Value};

/// A call with constant arguments is worked out if it cannot build more than this.
const FOLDED_TEXT_BYTES: usize = 4096;

/// `Err` if the term raises an error whatever the event.
type Estimated<'a> = Result<Estimate<'a>, Reason>;

/// Its `no` takes in the errors.
pub(super) fn condition(expression: &Expression) -> Condition<'_> {
    let Condition { yes, no } = match estimate(&expression.root) {
        Ok(Estimate::Boolean(condition)) => condition,
        Ok(Estimate::Attribute(name)) if !attribute::is_always_string(name) => Condition::unknown(),
        Ok(_) => {
            Condition::never("the result is a string or a number, never TRUE; write a comparison, as in type = 'a'")
        }
        Err(reason) => Condition::never(reason),
    };
    Condition { yes, no: if is_sure_boolean(&expression.root) { no } else { Ways::any() } }
}

/// Whether the term gives a boolean, without an error, for every event.
fn is_sure_boolean(term: &Term) -> bool {
    let is_logic = |step: &Step| matches!(step, Step::Binary(Operator::And | Operator::Or | Operator::Xor, right) if is_sure_boolean(right));
    let is_text_test = |step: &Step| {
        matches!(step, Step::Like { .. } | Step::Binary(Operator::Equal | Operator::NotEqual, Term::String(_)))
    };
    match term {
        Term::Boolean(_) | Term::Exists(_) => true,
        Term::Not(operand) => is_sure_boolean(operand),
        Term::Chain(first, steps) => match &**first {
            Term::Attribute(name) if attribute::is_required(name) => {
                is_text_test(&steps[0]) && steps[1..].iter().all(is_logic)
            }
            first => is_sure_boolean(first) && steps.iter().all(is_logic),
        },
        _ => false,
    }
}

fn estimate(term: &Term) -> Estimated<'_> {
    match term {
        Term::String(text) => Ok(Estimate::Literal(text.to_string())),
        Term::Integer(number) => Ok(Value::Integer(*number).into()),
        Term::Boolean(truth) => Ok(Value::Boolean(*truth).into()),
        Term::Attribute(name) if &**name == "specversion" => Ok(Estimate::Literal(attribute::SPEC_VERSION.into())),
        Term::Attribute(name) => attribute::can_exist(name).map(|()| Estimate::Attribute(name)),
        Term::Exists(name) => Ok(Estimate::Boolean(attribute::exists(name))),
        Term::Not(operand) => estimate(operand).and_then(not),
        Term::Negate(operand) => estimate(operand).and_then(negate),
        Term::Call(function, arguments) => {
            arguments.iter().map(estimate).collect::<Result<_, _>>().and_then(|arguments| call(*function, arguments))
        }
        Term::Chain(first, steps) => {
            let mut so_far = estimate(first);
            for step in steps {
                so_far = so_far.and_then(|left| follow(left, step));
            }
            so_far
        }
    }
}

fn boolean(condition: Condition<'_>) -> Estimated<'_> {
    match (condition.yes.why_none(), condition.no.why_none()) {
        (Some(yes), Some(no)) => Err(if no.len() > yes.len() { no } else { yes }.into()),
        _ => Ok(Estimate::Boolean(condition)),
    }
}

fn not(operand: Estimate<'_>) -> Estimated<'_> {
    match operand {
        Estimate::Integer(_) => {
            Err("NOT of an integer is an error; NOT binds most tightly, so write NOT (a = 1)".into())
        }
        operand => boolean(operand.into_condition().not()),
    }
}

fn negate(operand: Estimate<'_>) -> Estimated<'_> {
    operand.to_integer().map(|range| Estimate::Integer(-range.end()..=-range.start()))
}

fn follow<'a>(left: Estimate<'a>, step: &'a Step) -> Estimated<'a> {
    let (condition, negated) = match step {
        Step::Binary(operator, right) => return binary(*operator, left, estimate(right)),
        Step::Like { negated, pattern } => (left.like(pattern), negated),
        Step::In { negated, set } => (contains(set, &left), negated),
    };
    boolean(if *negated { condition.not() } else { condition })
}

fn contains<'a>(set: &'a [Term], value: &Estimate<'a>) -> Condition<'a> {
    let equal = |element| estimate(element).and_then(|it| it.equals(value.clone())).unwrap_or_else(Condition::failing);
    set.iter().map(equal).reduce(Condition::or).unwrap_or_else(Condition::unknown)
}

fn binary<'a>(operator: Operator, left: Estimate<'a>, right: Estimated<'a>) -> Estimated<'a> {
    use Operator::{Add, Divide, Multiply, Remainder, Subtract};
    let skippable = |right: Estimated<'a>| right.map_or_else(Condition::failing, Estimate::into_condition);
    boolean(match operator {
        Multiply | Divide | Remainder | Add | Subtract => return arithmetic(operator, &left, &right?),
        Operator::And => left.into_condition().and(skippable(right)),
        Operator::Or => left.into_condition().or(skippable(right)),
        Operator::Xor => left.into_condition().xor(right?.into_condition()),
        Operator::Equal => left.equals(right?)?,
        Operator::NotEqual => left.equals(right?)?.not(),
        _ => left.compare(operator, &right?)?,
    })
}

fn arithmetic<'a>(operator: Operator, left: &Estimate<'_>, right: &Estimate<'_>) -> Estimated<'a> {
    left.to_integer()?;
    match (operator, only(&right.to_integer()?), left.constant().zip(right.constant())) {
        (Operator::Divide | Operator::Remainder, Some(0), _) => Err("it divides by zero".into()),
        (_, _, Some((left, right))) => {
            apply(operator, &left, &right).map(Estimate::from).map_err(|_| "the arithmetic overflows 32 bits".into())
        }
        (Operator::Remainder, Some(divisor), _) => Ok(Estimate::Integer(1 - divisor.abs()..=divisor.abs() - 1)),
        _ => Ok(Estimate::Integer(ALL_INTEGERS)),
    }
}

fn call(function: Function, mut arguments: Vec<Estimate<'_>>) -> Estimated<'_> {
    let count = |argument: &Estimate<'_>| {
        let most = usize::try_from(*argument.to_integer()?.end());
        most.map_err(|_| Reason::from("a negative number of characters is an error; to count from the end, use RIGHT"))
    };
    let natural = Estimate::Integer(0..=*ALL_INTEGERS.end());
    let estimate = match function {
        Function::Bool => return boolean(arguments.remove(0).into_condition()),
        Function::Int => Estimate::Integer(arguments[0].to_integer()?),
        Function::Abs => arguments[0].to_integer().map(|_| natural)?,
        Function::Length => natural,
        Function::Lower => Estimate::Text(Text::Lower),
        Function::Upper => Estimate::Text(Text::Upper),
        Function::Left | Function::Right => Estimate::Text(Text::Short(count(&arguments[1])?)),
        Function::Substring => match (only(&arguments[1].to_integer()?), arguments.get(2).map(count).transpose()?) {
            (Some(0), _) => Estimate::Text(Text::Empty),
            (_, length) => Estimate::Text(length.map_or(Text::Any, Text::Short)),
        },
        Function::String | Function::Trim | Function::Concat | Function::ConcatWithSeparator => {
            Estimate::Text(Text::Any)
        }
    };
    folded(function, &arguments).unwrap_or(Ok(estimate))
}

fn folded<'a>(function: Function, arguments: &[Estimate<'_>]) -> Option<Estimated<'a>> {
    let (mut terms, mut bytes) = (Vec::new(), 0);
    for argument in arguments {
        terms.push(match argument.constant()? {
            Value::String(text) => {
                bytes += text.len();
                Term::String(text.into())
            }
            Value::Integer(number) => Term::Integer(number),
            Value::Boolean(truth) => Term::Boolean(truth),
        });
    }
    if (bytes + terms.len()) * terms.len() > FOLDED_TEXT_BYTES {
        return None;
    }
    let (term, unread) = (Term::Call(function, terms), EventBuilder::new("a", "a", "a").build(&Limits::FORMAT).ok()?);
    let outcome = Evaluator::new(unread.view().head()).evaluate(&term).map(Estimate::from);
    Some(outcome.map_err(|failure| format!("a function's constant argument {}", failure.kind).into()))
}
