//! Turns a conversation into a prompt's text with the model's chat template, as transformers does.

mod capabilities;
mod image_marks;
mod jinja;
mod python;
mod reshape;
mod source;
mod variables;

use actorlm_backends::ImageFile;
use serde_json::{Map, Value};
use tokenizers::Tokenizer;

use super::chat_format::ChatFormat;
use super::special_tokens::{Rendered, SpecialTokens};
use crate::chat::conversation::{Conversation, PromptEnding};
use crate::chat::counted::Counted;
use crate::{Error, Message};
use capabilities::Capabilities;
pub(super) use jinja::{Fuel, token_text};
use jinja::{Jinja, RenderError};
pub(super) use python::spaced_json;
pub(super) use source::Sources;
use variables::Variables;

/// Follows the text that a reply continues, to show where the template put it. The space shows whether it was trimmed.
const CONTINUATION: &str = "THE_REPLY_GOES_ON_HERE ";

pub(super) struct ChatTemplate {
    default: Variant,
    /// Some models have a second template, for conversations that have tools.
    tool_use: Option<Variant>,
}

struct Variant {
    jinja: Jinja,
    capabilities: Capabilities,
}

/// What a rendering needs beside the conversation.
pub(super) struct RenderContext<'a> {
    pub chat_format: &'a ChatFormat,
    pub special_tokens: &'a SpecialTokens,
    pub fuel: Fuel,
    /// Sees the length of the text as it grows, and can end the rendering.
    pub check: &'a dyn Fn(usize) -> Result<(), Error>,
}

impl ChatTemplate {
    /// `settings` is the model's `tokenizer_config.json`.
    pub fn compile(sources: Sources, settings: &Map<String, Value>) -> Result<Self, Error> {
        let compile = |source: String| -> Result<Variant, Error> {
            let jinja = Jinja::compile(&source, settings)?;
            Ok(Variant {
                capabilities: Capabilities::probe(&jinja),
                jinja,
            })
        };
        Ok(Self {
            default: compile(sources.default)?,
            tool_use: sources.tool_use.map(compile).transpose()?,
        })
    }

    pub fn chat_format(&self, tokenizer: &Tokenizer) -> ChatFormat {
        let variant = self.tool_use.as_ref().unwrap_or(&self.default);
        ChatFormat::new(
            tokenizer,
            &variant.jinja.source(),
            variant.capabilities.shows_tools,
        )
    }

    /// Notes what the model has for an image in a prompt's text.
    pub fn set_image_marker(&mut self, marker: &str) {
        for variant in [&mut self.default].into_iter().chain(&mut self.tool_use) {
            variant.capabilities.probe_images(&variant.jinja, marker);
        }
    }

    /// The prompt's text, and the image for each marker in it. `None` if it takes more than [`Fuel::Quick`].
    pub fn render(
        &self,
        conversation: &Conversation,
        ending: PromptEnding,
        context: &RenderContext<'_>,
    ) -> Result<Option<(Rendered, Vec<ImageFile>)>, Error> {
        let for_tools = self
            .tool_use
            .as_ref()
            .filter(|_| !conversation.tools.is_empty());
        let Variant {
            jinja,
            capabilities,
        } = for_tools.unwrap_or(&self.default);
        let mut variables = Variables::tagged(conversation, context.special_tokens);
        variables.omits_generation_prompt = ending != PromptEnding::GenerationPrompt;
        let is_continued = ending == PromptEnding::InFinalMessage;
        if let Some(last) = variables.messages.last_mut().filter(|_| is_continued) {
            let mut open = Message::clone(last);
            open.content += CONTINUATION;
            *last = Counted::new(open);
        }
        reshape::fit(&mut variables, capabilities, context.chat_format)?;
        let render = |variables: &Variables| {
            jinja.render(
                variables.to_value(&capabilities.content),
                context.fuel,
                context.check,
            )
        };

        let mut outcome = render(&variables);
        if matches!(outcome, Err(RenderError::Refused(_))) {
            variables.messages = reshape::alternate(&variables.messages);
            outcome = render(&variables);
        }
        let finish = |text| Some((Rendered::untag(text), variables.shown_images()));
        match outcome {
            Ok(text) if is_continued => Ok(finish(cut_at_continuation(text)?)),
            Ok(text) => Ok(finish(text)),
            Err(RenderError::OutOfQuickFuel) => Ok(None),
            Err(RenderError::Stopped(failure)) => Err(failure),
            Err(RenderError::Refused(cause)) => Err(Error::Text(format!(
                "the chat template refused the conversation: {cause}"
            ))),
        }
    }
}

fn cut_at_continuation(mut text: String) -> Result<String, Error> {
    let Some(end) = text.rfind(CONTINUATION.trim_end()) else {
        return Err(Error::Text(
            "the chat template leaves out the final message, so it cannot be continued".into(),
        ));
    };
    let was_trimmed = !text[end..].starts_with(CONTINUATION);
    text.truncate(if was_trimmed {
        text[..end].trim_end().len()
    } else {
        end
    });
    Ok(text)
}
