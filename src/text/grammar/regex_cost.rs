//! Estimates the work to compile a regular expression, from its syntax alone.
//!
//! llguidance limits its own work, but only between one derivative and the next, and only after the
//! pattern has been parsed. This covers the two ways in which a short pattern makes those steps
//! long: character classes, which expand to hundreds of ranges, and long runs of optional items,
//! whose first derivative is quadratic in the run.

use std::convert::Infallible;

use regex_syntax::ast::{self, Ast, ClassSetItem, RepetitionKind, RepetitionRange};

/// In nanoseconds, like the result.
const PER_BYTE: f64 = 1e3;
const PER_NAMED_CLASS: f64 = 100e3;
const PER_OPTIONAL_PAIR: f64 = 1e3;
/// Ignoring case visits every character of a class.
const PER_FOLDED_CHAR: f64 = 10.0;
const ALL_CHARS: f64 = char::MAX as u32 as f64;

/// A pattern that does not parse costs only its length, and llguidance says what is wrong with it.
pub(super) fn regex_cost(pattern: &str) -> f64 {
    let mut cost = PER_BYTE * pattern.len() as f64;
    // The parser refuses more than 250 levels, which bounds the recursion below.
    if let Ok(ast) = ast::parse::Parser::new().parse(pattern) {
        let Ok(classes) = ast::visit(&ast, Classes::default());
        cost += classes;
        optional_run(&ast, &mut cost);
    }
    cost
}

#[derive(Default)]
struct Classes {
    named: f64,
    chars: f64,
    ignores_case: bool,
}

impl Classes {
    fn add_named(&mut self) {
        self.named += 1.0;
        self.chars += ALL_CHARS;
    }

    fn note(&mut self, flags: Option<&ast::Flags>) {
        let state = flags.and_then(|flags| flags.flag_state(ast::Flag::CaseInsensitive));
        self.ignores_case |= state == Some(true);
    }
}

impl ast::Visitor for Classes {
    type Output = f64;
    type Err = Infallible;

    fn visit_pre(&mut self, node: &Ast) -> Result<(), Infallible> {
        match node {
            Ast::ClassUnicode(_) => self.add_named(),
            // Outside brackets these are not folded.
            Ast::ClassPerl(_) => self.named += 1.0,
            Ast::Flags(set) => self.note(Some(&set.flags)),
            Ast::Group(group) => self.note(group.flags()),
            _ => {}
        }
        Ok(())
    }

    fn visit_class_set_item_pre(&mut self, item: &ClassSetItem) -> Result<(), Infallible> {
        match item {
            ClassSetItem::Unicode(_) | ClassSetItem::Perl(_) => self.add_named(),
            ClassSetItem::Bracketed(_) | ClassSetItem::Ascii(_) => self.chars += ALL_CHARS,
            ClassSetItem::Range(range) => {
                self.chars += f64::from(range.end.c as u32 - range.start.c as u32);
            }
            _ => {}
        }
        Ok(())
    }

    fn finish(self) -> Result<f64, Infallible> {
        let folded = if self.ignores_case { self.chars } else { 0.0 };
        Ok(self.named * PER_NAMED_CLASS + folded * PER_FOLDED_CHAR)
    }
}

/// If `node` can match nothing, how many optional items it has in a row. Adds the cost of its runs.
fn optional_run(node: &Ast, cost: &mut f64) -> Option<f64> {
    match node {
        Ast::Empty(_) | Ast::Flags(_) | Ast::Assertion(_) => Some(0.0),
        Ast::Literal(_)
        | Ast::Dot(_)
        | Ast::ClassUnicode(_)
        | Ast::ClassPerl(_)
        | Ast::ClassBracketed(_) => None,
        Ast::Group(group) => optional_run(&group.ast, cost),
        Ast::Repetition(repetition) => {
            let inner = optional_run(&repetition.ast, cost);
            let least = match &repetition.op.kind {
                RepetitionKind::ZeroOrOne | RepetitionKind::ZeroOrMore => 0,
                RepetitionKind::OneOrMore => 1,
                RepetitionKind::Range(
                    RepetitionRange::Exactly(least)
                    | RepetitionRange::AtLeast(least)
                    | RepetitionRange::Bounded(least, _),
                ) => *least,
            };
            inner.or((least == 0).then_some(1.0))
        }
        Ast::Alternation(alternation) => {
            let runs = alternation
                .asts
                .iter()
                .filter_map(|option| optional_run(option, cost));
            runs.reduce(f64::max).map(|run| run.max(1.0))
        }
        Ast::Concat(concat) => {
            let mut run = 0.0;
            let mut is_optional = true;
            for item in &concat.asts {
                if let Some(more) = optional_run(item, cost) {
                    *cost += PER_OPTIONAL_PAIR * run * more;
                    run += more;
                } else {
                    run = 0.0;
                    is_optional = false;
                }
            }
            is_optional.then_some(run)
        }
    }
}
