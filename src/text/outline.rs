//! Works out, from a reply's settings, what watches it and what holds it to its form.

use std::sync::Arc;

use actorlm_actors::{Guide, Transcriber};

use super::Text;
use super::dialect::{Mark, Reasoning};
use super::grammar::{self, Format, Shape};
use super::splitter::Splitter;
use super::stop::StopString;
use super::transcript::transcriber;
use crate::counted::Counted;
use crate::{Error, Tool, ToolChoice};

/// What a reply follows.
pub(crate) enum Occasion<'a> {
    /// Raw text or tokens, with the session's own end tokens if it has any.
    Raw(Option<Vec<u32>>),
    Chat {
        tools: &'a Counted<Vec<Tool>>,
        prompt: &'a [u32],
    },
}

/// The settings of a reply that concern its text.
#[derive(Debug, Clone, PartialEq, Default)]
pub(crate) struct Outline {
    pub stop: Vec<StopString>,
    pub format: Option<Format>,
    pub tool_choice: ToolChoice,
    pub single_call: bool,
}

pub(crate) struct Watchers {
    pub transcriber: Transcriber,
    pub guide: Option<Guide>,
    pub banned: Option<u32>,
}

impl Outline {
    /// The indices of the tools that the reply may call.
    fn callable(&self, tools: &[Tool]) -> Result<Vec<usize>, Error> {
        let allows = |index: &usize| match &self.tool_choice {
            ToolChoice::Auto | ToolChoice::Required => true,
            ToolChoice::None => false,
            ToolChoice::Named(name) => tools[*index].name == *name,
        };
        let callable: Vec<usize> = (0..tools.len()).filter(allows).collect();
        if callable.is_empty() && self.must_call() {
            return Err(Error::invalid(
                "tool_choice",
                &self.tool_choice,
                "met by one of the conversation's tools",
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

    pub async fn watchers(
        self,
        text: &Arc<Text>,
        occasion: &Occasion<'_>,
    ) -> Result<Watchers, Error> {
        let (offered, reasoning) = match occasion {
            Occasion::Raw(_) => (Counted::default(), None),
            Occasion::Chat { tools, prompt } => {
                ((*tools).clone(), Some(text.dialect.reasoning_after(prompt)))
            }
        };
        let callable = self.callable(&offered)?;
        let tools = || callable.iter().map(|&index| &offered[index]);
        let names = tools().map(|tool| tool.name.clone()).collect();
        let splitter =
            reasoning.map(|reasoning| Splitter::new(text.dialect.calls, names, reasoning));
        // A call is kept out by a ban on the token that opens it, or where there is none, by a grammar.
        let forbids_calls = callable.is_empty() && !offered.is_empty();
        let banned = text.dialect.token(Mark::CallOpen).filter(|_| forbids_calls);
        let is_held = self.must_call()
            || self.format.is_some()
            || (forbids_calls && banned.is_none())
            || tools().any(|tool| tool.strict || self.single_call);
        let shape = Shape {
            reasoning: reasoning.unwrap_or(Reasoning::Excluded),
            several_calls: !self.single_call && !matches!(self.tool_choice, ToolChoice::Named(_)),
            text: (!self.must_call()).then_some(self.format),
            offered,
            callable,
        };
        Ok(Watchers {
            transcriber: transcriber(text.clone(), self.stop, splitter),
            guide: if is_held {
                Some(grammar::guide(text.clone(), shape).await?)
            } else {
                None
            },
            banned,
        })
    }
}
