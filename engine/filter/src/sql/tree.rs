//! The compiled form of an expression.
//!
//! Operators that apply from left to right are a flat list, not a leaning tree. So the tree is only as deep as the
//! text is nested, and a thousand `OR`s need no more stack than one, to evaluate or to drop.

use std::sync::Arc;

use super::function::Function;
use super::like::Pattern;
use super::value::Type;

#[derive(Clone, Debug)]
pub(crate) enum Term {
    String(Box<str>),
    Integer(i32),
    Boolean(bool),
    /// Shared, so that an error can name it without allocating.
    Attribute(Arc<str>),
    Exists(Arc<str>),
    Not(Box<Term>),
    Negate(Box<Term>),
    Call(Function, Vec<Term>),
    /// The first term, then each step applied to the value so far. There is at least one step.
    Chain(Box<Term>, Vec<Step>),
}

#[derive(Clone, Debug)]
pub(crate) enum Step {
    Binary(Operator, Term),
    Like { negated: bool, pattern: Box<Pattern> },
    In { negated: bool, set: Vec<Term> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operator {
    Multiply,
    Divide,
    Remainder,
    Add,
    Subtract,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    And,
    Or,
    Xor,
}

impl Term {
    /// The first attribute whose value it reads.
    pub(crate) fn attribute(&self) -> Option<&Arc<str>> {
        match self {
            Self::Attribute(name) => Some(name),
            Self::String(_) | Self::Integer(_) | Self::Boolean(_) | Self::Exists(_) => None,
            Self::Not(operand) | Self::Negate(operand) => operand.attribute(),
            Self::Call(_, arguments) => arguments.iter().find_map(Self::attribute),
            Self::Chain(first, steps) => first.attribute().or_else(|| steps.iter().find_map(Step::attribute)),
        }
    }
}

impl Operator {
    /// A higher number binds more tightly.
    pub(crate) fn precedence(self) -> u8 {
        match self {
            Self::Multiply | Self::Divide | Self::Remainder => 4,
            Self::Add | Self::Subtract => 3,
            Self::Equal | Self::NotEqual | Self::Less | Self::LessOrEqual | Self::Greater | Self::GreaterOrEqual => 2,
            Self::And | Self::Or | Self::Xor => 1,
        }
    }
}

impl Step {
    fn attribute(&self) -> Option<&Arc<str>> {
        match self {
            Self::Binary(_, right) => right.attribute(),
            Self::Like { .. } => None,
            Self::In { set, .. } => set.iter().find_map(Term::attribute),
        }
    }

    pub(crate) fn result_type(&self) -> Type {
        use Operator::{Add, Divide, Multiply, Remainder, Subtract};
        match self {
            Self::Binary(Multiply | Divide | Remainder | Add | Subtract, _) => Type::Integer,
            _ => Type::Boolean,
        }
    }
}
