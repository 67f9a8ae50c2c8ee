//! Builds, from a reply's settings, the grammar that constrains it and the detokenizer that reads it.

use std::sync::Arc;

use actorlm_actors::{GrammarMatcher, Output, OutputProcessor};

use super::TextProcessor;
use super::chat_format::Reasoning;
use super::detokenizer::Detokenizer;
use super::grammar::{self, Format, GrammarSpec, TextRule};
use super::reply_parser::{ParserSettings, ReplyParser};
use super::stop::{StopMatcher, StopString};
use crate::chat::conversation::PromptEnding;
use crate::chat::counted::Counted;
use crate::{Error, Piece, Tool, ToolChoice};

/// The kind of prompt that a reply continues.
pub(crate) enum PromptKind<'a> {
    /// Raw text or tokens, with the session's own end tokens if it has any.
    Raw { end_tokens: Option<Vec<u32>> },
    Chat {
        tools: &'a Counted<Vec<Tool>>,
        prompt: &'a [u32],
        ending: PromptEnding,
    },
}

/// The settings of a reply that concern its text.
#[derive(Debug, Clone, PartialEq, Default)]
pub(crate) struct OutputOptions {
    pub stop: Vec<StopString>,
    pub min_tokens: usize,
    pub format: Option<Format>,
    pub tool_choice: ToolChoice,
    pub allowed_tools: Option<Arc<[String]>>,
    pub single_call: bool,
}

pub(crate) struct OutputPipeline {
    pub processor: OutputProcessor<Piece>,
    pub grammar: Option<GrammarMatcher>,
    /// The token that opens a tool call, if the reply may not have one.
    pub banned_token: Option<u32>,
    /// The special tokens that stop strings spell. Those never appear in the text.
    pub stop_tokens: Vec<u32>,
}

impl OutputPipeline {
    /// For a model without a tokenizer, whose pieces have only their tokens.
    pub fn without_text() -> Self {
        Self {
            processor: Box::new(|_, sampled, finish_reason| {
                Ok(Output {
                    item: Piece::without_text(sampled, finish_reason),
                    finish_reason,
                })
            }),
            grammar: None,
            banned_token: None,
            stop_tokens: Vec::new(),
        }
    }
}

impl OutputOptions {
    pub fn needs_text(&self) -> bool {
        *self
            != Self {
                min_tokens: self.min_tokens,
                ..Self::default()
            }
    }

    /// The indices of the tools that the reply may call.
    fn callable(&self, tools: &[Tool]) -> Result<Vec<usize>, Error> {
        let allows = |index: &usize| match &self.tool_choice {
            ToolChoice::Auto | ToolChoice::Required => true,
            ToolChoice::None => false,
            ToolChoice::Named(name) => tools[*index].name == *name,
        };
        let mut callable: Vec<usize> = (0..tools.len()).filter(allows).collect();
        if let Some(names) = &self.allowed_tools {
            if let Some(unknown) = names
                .iter()
                .find(|name| tools.iter().all(|tool| tool.name != **name))
            {
                return Err(Error::invalid(
                    "an allowed tool",
                    format!("{unknown:.200}"),
                    "one of the conversation's tools",
                ));
            }
            callable.retain(|&index| names.contains(&tools[index].name));
        }
        if callable.is_empty() && self.must_call() {
            return Err(Error::invalid(
                "tool_choice",
                &self.tool_choice,
                "auto or none, as no tool of the conversation can meet it",
            ));
        }
        Ok(callable)
    }

    fn must_call(&self) -> bool {
        matches!(
            self.tool_choice,
            ToolChoice::Required | ToolChoice::Named(_)
        )
    }

    pub async fn into_pipeline(
        self,
        text: &Arc<TextProcessor>,
        prompt_kind: &PromptKind<'_>,
    ) -> Result<OutputPipeline, Error> {
        let (offered, reasoning) = match prompt_kind {
            PromptKind::Raw { .. } => (Counted::default(), None),
            PromptKind::Chat {
                tools,
                ending: PromptEnding::InFinalMessage,
                ..
            } => ((*tools).clone(), Some(Reasoning::Excluded)),
            PromptKind::Chat { tools, prompt, .. } => (
                (*tools).clone(),
                Some(text.chat_format.reasoning_after(prompt)),
            ),
        };
        let callable = self.callable(&offered)?;
        let tools = || callable.iter().map(|&index| &offered[index]);
        // A call is kept out by a ban on the token that opens it, or where there is none, by a grammar.
        let forbids_calls = callable.is_empty() && !offered.is_empty();
        let chat_format = &text.chat_format;
        let opening_token = chat_format
            .calls
            .markers()
            .open
            .and_then(|open| chat_format.token(open));
        let banned = opening_token.filter(|_| forbids_calls);
        let is_constrained = self.must_call()
            || self.format.is_some()
            || (1..offered.len()).contains(&callable.len())
            || (forbids_calls && banned.is_none())
            || tools().any(|tool| tool.strict || self.single_call);
        let parser = reasoning.map(|reasoning| {
            ReplyParser::new(ParserSettings {
                format: chat_format.calls,
                tools: offered.clone(),
                callable: callable.clone(),
                reasoning,
                names_channel: chat_format
                    .reasoning
                    .is_some_and(|format| format.names_channel),
                is_constrained,
                must_call: self.must_call(),
            })
        });
        let spec = GrammarSpec {
            reasoning: reasoning.unwrap_or(Reasoning::Excluded),
            several_calls: !self.single_call && !matches!(self.tool_choice, ToolChoice::Named(_)),
            text: match (self.must_call(), self.format) {
                (true, _) => TextRule::Forbidden,
                (false, None) => TextRule::Any,
                (false, Some(format)) => TextRule::Matching(format),
            },
            offered,
            callable,
        };
        let grammar = if is_constrained {
            Some(grammar::compile(text.clone(), spec).await?)
        } else {
            None
        };
        let runs_on = matches!(
            prompt_kind,
            PromptKind::Raw { .. }
                | PromptKind::Chat {
                    ending: PromptEnding::InFinalMessage,
                    ..
                }
        );
        let spelled = self
            .stop
            .iter()
            .filter_map(|stop| text.tokenizer.token_to_id(stop.as_str()));
        let stop_tokens = spelled
            .filter(|&token| text.special_tokens.is_special(token))
            .collect();
        let stop_matcher = StopMatcher::new(self.stop).after_tokens(self.min_tokens);
        let mut detokenizer = Detokenizer::new(text.clone(), stop_matcher, parser, runs_on);
        Ok(OutputPipeline {
            processor: Box::new(move |history, sampled, finish_reason| {
                let piece = detokenizer.next_piece(history, sampled, finish_reason)?;
                Ok(Output {
                    finish_reason: piece.finish_reason,
                    item: piece,
                })
            }),
            grammar,
            banned_token: banned,
            stop_tokens,
        })
    }
}
