//! A client's context-free grammar, in llama.cpp's GBNF or in Lark.
//!
//! It is read here and written again, so llguidance sees none of its own extensions, whose cost has no bound.

mod escape;
mod lexer;

use std::collections::HashMap;

use super::keywords::check_regex;
use super::regex_cost::regex_cost;
use lexer::{Lexer, Syntax, Token};

const MAX_RULES: usize = 1024;
/// In nanoseconds, for each token and each pair of optional items once a terminal is written out in full.
const PER_TOKEN: f64 = 20e3;
const PER_OPTIONAL_PAIR: f64 = 1e3;

pub(super) struct ContextFreeGrammar {
    syntax: Syntax,
    imports: Vec<String>,
    rules: Vec<Rule>,
}

struct Rule {
    /// `None` for an `%ignore`.
    name: Option<String>,
    body: Vec<Token>,
}

/// A rule with the terminals that it names written out.
#[derive(Clone, Copy, Default)]
struct Expansion {
    cost: f64,
    optional_items: f64,
}

impl ContextFreeGrammar {
    pub fn parse(source: &str) -> Result<Self, String> {
        let is_gbnf_rule = |line: &str| {
            line.split_once("::=")
                .is_some_and(|(name, _)| name.trim() == "root")
        };
        let syntax = if source.lines().any(is_gbnf_rule) {
            Syntax::Gbnf
        } else {
            Syntax::Lark
        };
        let source = format!("\n{source}");
        let mut lexer = Lexer {
            rest: &source,
            syntax,
        };
        let mut imports = Vec::new();
        let mut rules = vec![Rule {
            name: None,
            body: Vec::new(),
        }];
        while let Some(token) = lexer.next()? {
            let body = &mut rules.last_mut().expect("there is one from the start").body;
            match token {
                Token::Define => match body.pop() {
                    Some(Token::Name(name)) => rules.push(Rule {
                        name: Some(name),
                        body: Vec::new(),
                    }),
                    _ => return Err("the grammar has a rule without a name".into()),
                },
                Token::Ignore => rules.push(Rule {
                    name: None,
                    body: Vec::new(),
                }),
                Token::Import(line) => imports.push(line),
                token => body.push(token),
            }
        }
        let has_start = syntax == Syntax::Gbnf
            || rules
                .iter()
                .any(|rule| rule.name.as_deref() == Some("start"));
        if !rules.remove(0).body.is_empty() || !has_start {
            return Err(
                "the grammar must be GBNF with a rule `root`, or Lark with a rule `start`".into(),
            );
        } else if rules.len() + imports.len() > MAX_RULES {
            return Err(format!("the grammar has more than {MAX_RULES} rules"));
        }
        Ok(Self {
            syntax,
            imports,
            rules,
        })
    }

    /// An estimate of the time to compile it, in nanoseconds.
    pub fn cost(&self) -> Result<f64, String> {
        let is_terminal = |name: &str| {
            self.syntax == Syntax::Lark && !name.contains(|c: char| c.is_ascii_lowercase())
        };
        let named = self
            .rules
            .iter()
            .filter_map(|rule| Some((rule.name.as_deref()?, rule)));
        let terminals = named.filter(|(name, _)| is_terminal(name)).collect();
        let mut expanded = HashMap::new();
        let mut cost = 0.0;
        for rule in &self.rules {
            let expansion = expand(rule, &terminals, &mut expanded)?;
            cost += expansion.cost + PER_OPTIONAL_PAIR * expansion.optional_items.powi(2);
        }
        Ok(cost)
    }

    /// The grammar as one Lark expression.
    pub fn to_lark(&self) -> String {
        // In GBNF a name's case means nothing, and in Lark it marks a terminal.
        let rename = |name: &str| match (self.syntax, name) {
            (Syntax::Lark, _) => name.to_owned(),
            (Syntax::Gbnf, "root") => "start".into(),
            (Syntax::Gbnf, _)
                if name != "start" && name.bytes().all(|byte| byte.is_ascii_lowercase()) =>
            {
                name.into()
            }
            (Syntax::Gbnf, _) => name.chars().fold("rule_".into(), |mut renamed: String, c| {
                renamed.extend(c.is_ascii_uppercase().then_some('_'));
                renamed.push(c.to_ascii_lowercase());
                renamed
            }),
        };
        let mut lines = self.imports.clone();
        for rule in &self.rules {
            let head = rule
                .name
                .as_ref()
                .map_or("%ignore".into(), |name| rename(name) + ":");
            let words = rule.body.iter().map(|token| match token {
                Token::Name(name) => rename(name),
                Token::Regex(pattern) => format!("/{}/", llguidance::regex_to_lark(pattern, "")),
                Token::Literal(text) | Token::Operator(text) => text.clone(),
                Token::Define | Token::Import(_) | Token::Ignore => {
                    unreachable!("these begin a line")
                }
            });
            lines.push(format!("{head} {}", Vec::from_iter(words).join(" ")));
        }
        format!("%lark {{\n{}\n}}", lines.join("\n"))
    }
}

/// Terminals are copied into each other, so a few lines can double a regex many times. The recursion is bounded by [`MAX_RULES`].
fn expand<'a>(
    rule: &'a Rule,
    terminals: &HashMap<&str, &'a Rule>,
    expanded: &mut HashMap<&'a str, Expansion>,
) -> Result<Expansion, String> {
    let mut whole = Expansion::default();
    for token in &rule.body {
        whole.cost += PER_TOKEN;
        match token {
            Token::Regex(pattern) => {
                check_regex(pattern)?;
                whole.cost += regex_cost(pattern);
                whole.optional_items += pattern.matches(['?', '*', '{', '|']).count() as f64;
            }
            Token::Literal(text) => whole.cost += regex_cost(&regex_syntax::escape(text)),
            Token::Operator(operator) if operator.starts_with(['?', '*', '[', '{']) => {
                whole.optional_items += 1.0
            }
            Token::Name(name) if let Some(terminal) = terminals.get(name.as_str()) => {
                if !expanded.contains_key(name.as_str()) {
                    // This ends a circle, which llguidance then refuses.
                    expanded.insert(name, Expansion::default());
                    let expansion = expand(terminal, terminals, expanded)?;
                    expanded.insert(name, expansion);
                }
                whole.cost += expanded[name.as_str()].cost;
                whole.optional_items += expanded[name.as_str()].optional_items;
            }
            _ => {}
        }
    }
    Ok(whole)
}
