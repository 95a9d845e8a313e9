//! The compiled form of an expression.
//!
//! Operators that apply from left to right are a flat list, not a leaning tree. So the tree is only as deep as the
//! text is nested, and a thousand `OR`s need no more stack than one, to evaluate or to drop.

use super::function::Function;
use super::like::Pattern;
use super::value::Type;

#[derive(Clone, Debug)]
pub(super) enum Term {
    String(Box<str>),
    Integer(i32),
    Boolean(bool),
    Attribute(Box<str>),
    Exists(Box<str>),
    Not(Box<Term>),
    Negate(Box<Term>),
    Call(Function, Vec<Term>),
    /// The first term, then each step applied to the value so far. There is at least one step.
    Chain(Box<Term>, Vec<Step>),
}

#[derive(Clone, Debug)]
pub(super) enum Step {
    Binary(Operator, Term),
    Like { negated: bool, pattern: Box<Pattern> },
    In { negated: bool, set: Vec<Term> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operator {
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

impl Operator {
    /// A higher number binds more tightly.
    pub(super) fn precedence(self) -> u8 {
        match self {
            Self::Multiply | Self::Divide | Self::Remainder => 4,
            Self::Add | Self::Subtract => 3,
            Self::Equal | Self::NotEqual | Self::Less | Self::LessOrEqual | Self::Greater | Self::GreaterOrEqual => 2,
            Self::And | Self::Or | Self::Xor => 1,
        }
    }
}

impl Step {
    pub(super) fn result_type(&self) -> Type {
        use Operator::{Add, Divide, Multiply, Remainder, Subtract};
        match self {
            Self::Binary(Multiply | Divide | Remainder | Add | Subtract, _) => Type::Integer,
            _ => Type::Boolean,
        }
    }
}
