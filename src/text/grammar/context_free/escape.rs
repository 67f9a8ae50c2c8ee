//! Rewrites a grammar so that it matches the same texts as they are spelled inside a JSON string.

use regex_syntax::hir::{
    Capture, Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Repetition,
};
use serde_json::json;

use super::lexer::Token;
use super::{ContextFreeGrammar, Rule};

/// The characters that have a short escape. Other control characters are left out.
const ESCAPED: [char; 5] = ['"', '\\', '\n', '\r', '\t'];
/// Lark's common terminals that can match those, but for its comments.
const COMMON: [(&str, &str); 6] = [
    ("CR", r"\r"),
    ("LF", r"\n"),
    ("NEWLINE", r"(\r?\n)+"),
    ("WS", r"[ \t\r\n]+"),
    ("WS_INLINE", r"[ \t]+"),
    ("ESCAPED_STRING", r#""([^"\\]|\\.)*""#),
];

fn escape_text(text: &str) -> String {
    let quoted = json!(text).to_string();
    quoted[1..quoted.len() - 1].into()
}

/// The parser limits the nesting, and so this recursion.
fn escape_hir(hir: Hir) -> Hir {
    let literal = |text: &str| Hir::literal(escape_text(text).into_bytes());
    match hir.into_kind() {
        HirKind::Empty => Hir::empty(),
        HirKind::Look(look) => Hir::look(look),
        HirKind::Literal(bytes) => literal(&String::from_utf8_lossy(&bytes.0)),
        HirKind::Class(class) => {
            let mut class = match class {
                Class::Unicode(class) => class,
                Class::Bytes(class) => class.to_unicode_class().unwrap_or_else(ClassUnicode::empty),
            };
            let has = |c: &char| {
                class
                    .iter()
                    .any(|range| (range.start()..=range.end()).contains(c))
            };
            let mut options = Vec::from_iter(
                ESCAPED
                    .into_iter()
                    .filter(has)
                    .map(|c| literal(&c.to_string())),
            );
            let special = ESCAPED.map(|c| ClassUnicodeRange::new(c, c)).into_iter();
            class.difference(&ClassUnicode::new(
                special.chain([ClassUnicodeRange::new('\0', '\x1f')]),
            ));
            options.extend((!class.ranges().is_empty()).then(|| Hir::class(Class::Unicode(class))));
            Hir::alternation(options)
        }
        HirKind::Repetition(repetition) => Hir::repetition(Repetition {
            sub: Box::new(escape_hir(*repetition.sub)),
            ..repetition
        }),
        HirKind::Capture(Capture { sub, .. }) => escape_hir(*sub),
        HirKind::Concat(parts) => Hir::concat(parts.into_iter().map(escape_hir).collect()),
        HirKind::Alternation(options) => {
            Hir::alternation(options.into_iter().map(escape_hir).collect())
        }
    }
}

fn escape_regex(pattern: &str) -> Result<Token, String> {
    let hir = regex_syntax::parse(pattern)
        .map_err(|_| format!("the regex {pattern:.100} is not valid"))?;
    Ok(Token::Regex(escape_hir(hir).to_string()))
}

fn escape_body(body: &[Token]) -> Result<Vec<Token>, String> {
    let unquote =
        |quoted: &str| serde_json::from_str::<String>(quoted).expect("the lexer wrote it as JSON");
    let mut escaped = Vec::new();
    let mut rest = body;
    while let Some(first) = rest.first() {
        let (token, taken) = match rest {
            [
                Token::Literal(low),
                Token::Operator(dots),
                Token::Literal(high),
                ..,
            ] if dots == ".." => {
                let [low, high] = [low, high].map(|end| regex_syntax::escape(&unquote(end)));
                (escape_regex(&format!("[{low}-{high}]"))?, 3)
            }
            [Token::Literal(text), ..] => (
                Token::Literal(json!(escape_text(&unquote(text))).to_string()),
                1,
            ),
            [Token::Regex(pattern), ..] => (escape_regex(pattern)?, 1),
            _ => (first.clone(), 1),
        };
        escaped.push(token);
        rest = &rest[taken..];
    }
    Ok(escaped)
}

impl ContextFreeGrammar {
    /// Its [`cost`](Self::cost) must have been found acceptable.
    pub fn in_json_string(mut self) -> Result<Self, String> {
        for line in std::mem::take(&mut self.imports) {
            let names = line
                .split_once("common")
                .map(|(_, names)| names.trim_matches([' ', '.', '(', ')']));
            for import in names
                .ok_or("the grammar can import only from `common`")?
                .split(',')
            {
                let (name, alias) = import.split_once("->").unwrap_or((import, import));
                let [name, alias] = [name, alias].map(str::trim);
                match COMMON.iter().find(|(common, _)| *common == name) {
                    Some((_, pattern)) => self.rules.push(Rule {
                        name: Some(alias.into()),
                        body: vec![Token::Regex((*pattern).into())],
                    }),
                    None if name.ends_with("COMMENT") => {
                        return Err(format!("a tool's grammar must write out {name}"));
                    }
                    None => self
                        .imports
                        .push(format!("%import common.{name} -> {alias}")),
                }
            }
        }
        for rule in &mut self.rules {
            rule.body = escape_body(&rule.body)?;
        }
        Ok(self)
    }
}
