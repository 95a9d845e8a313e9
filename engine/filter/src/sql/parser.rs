//! Builds the tree by precedence climbing.
//!
//! Every recursion that the text can repeat goes through [`Parser::nested`], which enforces the depth limit.

use std::sync::Arc;

use super::CompileError;
use super::function::Function;
use super::lexer::{self, Kind, Token};
use super::like::Pattern;
use super::tree::{Operator, Step, Term};
use crate::Cause;
use crate::error::quoted;

type Parsed<T> = Result<T, CompileError>;

pub(super) fn parse(text: &str, depth: usize, depth_limit: usize) -> Parsed<Term> {
    let mut parser = Parser { text, tokens: lexer::tokens(text)?, position: 0, depth, depth_limit };
    let term = parser.expression(0)?;
    parser.expect(Kind::End, "an operator or the end of the expression")?;
    Ok(term)
}

struct Parser<'a> {
    text: &'a str,
    tokens: Vec<Token>,
    position: usize,
    depth: usize,
    depth_limit: usize,
}

impl<'a> Parser<'a> {
    /// Parses operators that bind more tightly than `above`.
    fn expression(&mut self, above: u8) -> Parsed<Term> {
        let first = self.unary()?;
        let mut steps = Vec::new();
        loop {
            steps.push(match self.peek() {
                Kind::Operator(operator) if operator.precedence() > above => {
                    self.advance();
                    Step::Binary(operator, self.expression(operator.precedence())?)
                }
                Kind::Not | Kind::Like | Kind::In => self.like_or_in()?,
                _ if steps.is_empty() => return Ok(first),
                _ => return Ok(Term::Chain(Box::new(first), steps)),
            });
        }
    }

    fn like_or_in(&mut self) -> Parsed<Step> {
        let negated = self.accept(Kind::Not);
        if self.accept(Kind::Like) {
            let literal = self.expect(Kind::String, "a quoted pattern after LIKE")?;
            let pattern = Pattern::compile(&lexer::unquote(self.source(&literal)));
            return Ok(Step::Like { negated, pattern: Box::new(pattern) });
        }
        self.expect(Kind::In, "LIKE or IN after NOT")?;
        let open = self.expect(Kind::Open, "\"(\" after IN")?;
        Ok(Step::In { negated, set: self.nested(&open, Self::list)? })
    }

    fn unary(&mut self) -> Parsed<Term> {
        let token = self.advance();
        match token.kind {
            // The sign is part of a literal: the smallest integer has no positive counterpart to negate.
            Kind::Operator(sign @ (Operator::Subtract | Operator::Add)) if self.peek() == Kind::Digits => {
                let digits = self.advance();
                self.integer(&digits, sign == Operator::Subtract)
            }
            Kind::Operator(Operator::Subtract) => self.nested(&token, Self::unary).map(Box::new).map(Term::Negate),
            Kind::Not => self.nested(&token, Self::unary).map(Box::new).map(Term::Not),
            Kind::Open => self.nested(&token, Self::group),
            Kind::Name if self.peek() == Kind::Open => self.call(&token),
            _ => self.atom(&token),
        }
    }

    fn atom(&mut self, token: &Token) -> Parsed<Term> {
        match token.kind {
            Kind::Digits => self.integer(token, false),
            Kind::String => Ok(Term::String(lexer::unquote(self.source(token)).into())),
            Kind::Boolean(truth) => Ok(Term::Boolean(truth)),
            Kind::Name => self.attribute(token).map(Term::Attribute),
            Kind::Exists => {
                let name = self.expect(Kind::Name, "an attribute name after EXISTS")?;
                self.attribute(&name).map(Term::Exists)
            }
            _ => Err(self.unexpected(token, "a value")),
        }
    }

    fn group(&mut self) -> Parsed<Term> {
        let term = self.expression(0)?;
        self.expect(Kind::Close, "an operator or \")\"")?;
        Ok(term)
    }

    fn call(&mut self, name: &Token) -> Parsed<Term> {
        let open = self.advance();
        let arguments = if self.accept(Kind::Close) { Vec::new() } else { self.nested(&open, Self::list)? };
        match Function::find(self.source(name), arguments.len()) {
            Ok(function) => Ok(Term::Call(function, arguments)),
            Err(message) => Err(self.refuse(name, Cause::MissingFunction(message))),
        }
    }

    /// One or more expressions, and the closing bracket.
    fn list(&mut self) -> Parsed<Vec<Term>> {
        let mut terms = Vec::new();
        loop {
            terms.push(self.expression(0)?);
            if !self.accept(Kind::Comma) {
                self.expect(Kind::Close, "\",\" or \")\"")?;
                return Ok(terms);
            }
        }
    }

    fn integer(&self, digits: &Token, negative: bool) -> Parsed<Term> {
        let magnitude = self.source(digits).parse::<i64>().ok();
        let number = magnitude.and_then(|number| i32::try_from(if negative { -number } else { number }).ok());
        number.map(Term::Integer).ok_or_else(|| {
            let message = format!("{} does not fit a 32-bit integer", quoted(self.source(digits)));
            self.refuse(digits, Cause::Syntax(message))
        })
    }

    fn attribute(&self, token: &Token) -> Parsed<Arc<str>> {
        let name = self.source(token);
        if name.contains('_') {
            let message = format!("{} is not an attribute name, which has only letters and digits", quoted(name));
            return Err(self.refuse(token, Cause::Syntax(message)));
        }
        Ok(name.to_ascii_lowercase().into())
    }

    fn nested<T>(&mut self, opener: &Token, parse: fn(&mut Self) -> Parsed<T>) -> Parsed<T> {
        if self.depth >= self.depth_limit {
            return Err(self.refuse(opener, Cause::TooDeep { limit: self.depth_limit }));
        }
        self.depth += 1;
        let parsed = parse(self);
        self.depth -= 1;
        parsed
    }

    fn peek(&self) -> Kind {
        self.tokens[self.position].kind
    }

    /// Takes the next token. `End` repeats.
    fn advance(&mut self) -> Token {
        let token = self.tokens[self.position].clone();
        self.position += usize::from(token.kind != Kind::End);
        token
    }

    fn accept(&mut self, kind: Kind) -> bool {
        let found = self.peek() == kind;
        if found {
            self.advance();
        }
        found
    }

    fn expect(&mut self, kind: Kind, expected: &str) -> Parsed<Token> {
        let token = self.advance();
        if token.kind == kind { Ok(token) } else { Err(self.unexpected(&token, expected)) }
    }

    fn source(&self, token: &Token) -> &'a str {
        &self.text[token.span.clone()]
    }

    fn unexpected(&self, token: &Token, expected: &str) -> CompileError {
        let found = match token.kind {
            Kind::End => "the end of the expression".to_owned(),
            _ => quoted(self.source(token)),
        };
        self.refuse(token, Cause::Syntax(format!("expected {expected}, found {found}")))
    }

    fn refuse(&self, token: &Token, cause: Cause) -> CompileError {
        CompileError::at(self.text, token.span.start, cause)
    }
}
