//! Splits a grammar in GBNF or Lark into tokens, each of which is spelled as llguidance's Lark has it.

use serde_json::json;

/// The most that `{m,n}` may repeat.
const MAX_REPEATS: usize = 10_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Syntax {
    Gbnf,
    Lark,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Token {
    Name(String),
    /// `:` or `::=`
    Define,
    /// With its quotes.
    Literal(String),
    /// Without its slashes.
    Regex(String),
    Operator(String),
    /// A whole `%import` line.
    Import(String),
    Ignore,
}

pub(super) struct Lexer<'a> {
    pub rest: &'a str,
    pub syntax: Syntax,
}

fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_-".contains(c)
}

impl<'a> Lexer<'a> {
    fn take_while(&mut self, is_part: impl Fn(char) -> bool) -> &'a str {
        let end = self.rest.find(|c| !is_part(c)).unwrap_or(self.rest.len());
        let (taken, rest) = self.rest.split_at(end);
        self.rest = rest;
        taken
    }

    fn skip(&mut self, prefix: &str) -> bool {
        let rest = self.rest.strip_prefix(prefix);
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }

    fn next_char(&mut self) -> Result<char, String> {
        let c = self
            .rest
            .chars()
            .next()
            .ok_or("the grammar ends inside a string, a class or a regex")?;
        self.rest = &self.rest[c.len_utf8()..];
        Ok(c)
    }

    /// Passes over space, comments, and what only shapes Lark's parse trees.
    fn skip_blanks(&mut self) {
        loop {
            let space = self.take_while(char::is_whitespace);
            let marks_rule = space.ends_with('\n')
                && self.rest.starts_with(['?', '!'])
                && self.rest[1..].starts_with(is_name_char);
            if self.skip("#") || self.skip("//") {
                self.take_while(|c| c != '\n');
            } else if self.skip("->") {
                self.take_while(|c| c == ' ');
                self.take_while(is_name_char);
            } else if marks_rule {
                self.rest = &self.rest[1..];
            } else {
                return;
            }
        }
    }

    pub fn next(&mut self) -> Result<Option<Token>, String> {
        self.skip_blanks();
        let is_lark = self.syntax == Syntax::Lark;
        let here = self.rest;
        let unexpected = || {
            format!(
                "the grammar has something unsupported at {:?}",
                &here[..here.floor_char_boundary(20)]
            )
        };
        Ok(Some(if here.is_empty() {
            return Ok(None);
        } else if here.starts_with(is_name_char) {
            Token::Name(self.take_while(is_name_char).into())
        } else if self.skip(if is_lark { ":" } else { "::=" }) {
            Token::Define
        } else if is_lark && self.skip("%import") {
            let names = self.take_while(|c| is_name_char(c) || " .,()>".contains(c));
            Token::Import(format!("%import{names}"))
        } else if is_lark && self.skip("%ignore") {
            Token::Ignore
        } else if is_lark && self.skip("..") {
            Token::Operator("..".into())
        } else {
            match self.next_char()? {
                '"' => self.literal()?,
                '/' if is_lark => self.regex()?,
                '[' if !is_lark => self.class()?,
                '.' if !is_lark => Token::Regex("(?s:.)".into()),
                '{' => self.repetition().ok_or_else(unexpected)?,
                c if "|()[]?*+".contains(c) => Token::Operator(c.into()),
                _ => return Err(unexpected()),
            }
        }))
    }

    /// One character of a string or a class.
    fn unescaped(&mut self) -> Result<char, String> {
        if !self.skip("\\") {
            return self.next_char();
        }
        let digits = match self.next_char()? {
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            c => return Ok(c),
        };
        let code = self
            .rest
            .get(..digits)
            .and_then(|hex| u32::from_str_radix(hex, 16).ok());
        let c = code
            .and_then(char::from_u32)
            .ok_or("the grammar has an escape that is no character")?;
        self.rest = &self.rest[digits..];
        Ok(c)
    }

    fn literal(&mut self) -> Result<Token, String> {
        let mut text = String::new();
        while !self.skip("\"") {
            text.push(self.unescaped()?);
        }
        Ok(match self.syntax == Syntax::Lark && self.skip("i") {
            true => Token::Regex(format!("(?i:{})", regex_syntax::escape(&text))),
            false => Token::Literal(json!(text).to_string()),
        })
    }

    fn class(&mut self) -> Result<Token, String> {
        let mut class = String::from(if self.skip("^") { "[^" } else { "[" });
        while !self.skip("]") {
            class += &format!("\\x{{{:x}}}", u32::from(self.unescaped()?));
            if !self.rest.starts_with("-]") && self.skip("-") {
                class += &format!("-\\x{{{:x}}}", u32::from(self.unescaped()?));
            }
        }
        Ok(Token::Regex(class + "]"))
    }

    fn regex(&mut self) -> Result<Token, String> {
        let mut pattern = String::new();
        while !self.skip("/") {
            let c = self.next_char()?;
            pattern.push(c);
            if c == '\\' {
                pattern.push(self.next_char()?);
            }
        }
        Ok(Token::Regex(
            match self.take_while(|c| "imsx".contains(c)) {
                "" => pattern,
                flags => format!("(?{flags}:{pattern})"),
            },
        ))
    }

    fn repetition(&mut self) -> Option<Token> {
        let bounds = self
            .take_while(|c| c.is_ascii_digit() || ", ".contains(c))
            .replace(' ', "");
        let is_bound = |text: &str| {
            text.is_empty() || text.parse().is_ok_and(|count: usize| count <= MAX_REPEATS)
        };
        (self.skip("}") && bounds.split(',').all(is_bound))
            .then(|| Token::Operator(format!("{{{bounds}}}")))
    }
}
