//! Splits an expression into tokens, each with its place in the text.

use std::ops::Range;

use super::CompileError;
use super::tree::Operator;
use crate::Cause;
use crate::error::quoted;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// An attribute or function name.
    Name,
    Digits,
    /// A string literal, with its quotes.
    String,
    Boolean(bool),
    Operator(Operator),
    Not,
    Like,
    In,
    Exists,
    Open,
    Close,
    Comma,
    End,
}

#[derive(Clone, Debug)]
pub(super) struct Token {
    pub kind: Kind,
    pub span: Range<usize>,
}

const KEYWORDS: [(&str, Kind); 9] = [
    ("and", Kind::Operator(Operator::And)),
    ("or", Kind::Operator(Operator::Or)),
    ("xor", Kind::Operator(Operator::Xor)),
    ("not", Kind::Not),
    ("like", Kind::Like),
    ("in", Kind::In),
    ("exists", Kind::Exists),
    ("true", Kind::Boolean(true)),
    ("false", Kind::Boolean(false)),
];

/// Longer symbols come before their prefixes.
const SYMBOLS: [(&str, Kind); 15] = [
    ("!=", Kind::Operator(Operator::NotEqual)),
    ("<>", Kind::Operator(Operator::NotEqual)),
    ("<=", Kind::Operator(Operator::LessOrEqual)),
    (">=", Kind::Operator(Operator::GreaterOrEqual)),
    ("<", Kind::Operator(Operator::Less)),
    (">", Kind::Operator(Operator::Greater)),
    ("=", Kind::Operator(Operator::Equal)),
    ("*", Kind::Operator(Operator::Multiply)),
    ("/", Kind::Operator(Operator::Divide)),
    ("%", Kind::Operator(Operator::Remainder)),
    ("+", Kind::Operator(Operator::Add)),
    ("-", Kind::Operator(Operator::Subtract)),
    ("(", Kind::Open),
    (")", Kind::Close),
    (",", Kind::Comma),
];

/// The tokens of `text`. The last is always `End`.
pub(super) fn tokens(text: &str) -> Result<Vec<Token>, CompileError> {
    let mut tokens = Vec::new();
    let mut rest = text;
    loop {
        rest = rest.trim_start_matches([' ', '\t', '\r', '\n']);
        let start = text.len() - rest.len();
        let (kind, length) = token(rest).map_err(|message| CompileError::at(text, start, Cause::Syntax(message)))?;
        tokens.push(Token { kind, span: start..start + length });
        if kind == Kind::End {
            return Ok(tokens);
        }
        rest = &rest[length..];
    }
}

fn token(rest: &str) -> Result<(Kind, usize), String> {
    let Some(first) = rest.chars().next() else { return Ok((Kind::End, 0)) };
    if first == '\'' || first == '"' {
        let length = string_length(rest.as_bytes()).ok_or_else(|| format!("the string has no closing {first}"))?;
        return Ok((Kind::String, length));
    }
    if first.is_ascii_alphanumeric() {
        let length = rest.bytes().take_while(|byte| byte.is_ascii_alphanumeric() || *byte == b'_').count();
        let word = &rest[..length];
        let kind = match KEYWORDS.iter().find(|(keyword, _)| keyword.eq_ignore_ascii_case(word)) {
            Some((_, kind)) => *kind,
            None if word.bytes().all(|byte| byte.is_ascii_digit()) => Kind::Digits,
            None => Kind::Name,
        };
        return Ok((kind, length));
    }
    if let Some((symbol, kind)) = SYMBOLS.iter().find(|(symbol, _)| rest.starts_with(symbol)) {
        return Ok((*kind, symbol.len()));
    }
    let hint = match first {
        '&' => "; write AND",
        '|' => "; write OR, or CONCAT to join strings",
        '!' => "; write NOT",
        '.' => "; a filter sees only attributes, not data, and numbers are whole",
        _ => "",
    };
    Err(format!("unexpected character {}{hint}", quoted(&rest[..first.len_utf8()])))
}

fn string_length(bytes: &[u8]) -> Option<usize> {
    let quote = bytes[0];
    let mut index = 1;
    loop {
        match *bytes.get(index)? {
            b'\\' => index += 2,
            byte if byte == quote && bytes.get(index + 1) == Some(&quote) => index += 2,
            byte if byte == quote => return Some(index + 1),
            _ => index += 1,
        }
    }
}

/// The value of a string token. Only the delimiter is unescaped: other backslashes stay, for `LIKE` to read.
pub(super) fn unquote(literal: &str) -> String {
    let quote = char::from(literal.as_bytes()[0]);
    let mut value = String::with_capacity(literal.len());
    let mut characters = literal[1..literal.len() - 1].chars();
    while let Some(character) = characters.next() {
        if character != '\\' && character != quote {
            value.push(character);
        } else if let Some(next) = characters.next() {
            if next != quote {
                value.push(character);
            }
            value.push(next);
        }
    }
    value
}
