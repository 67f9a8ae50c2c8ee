//! The fields of a request that make up its conversation.

use serde_json::{Map, Value};

use super::fields::Fields;
use super::tool::WireFunction;
use crate::{Overflow, SessionOptions, Tool, Turn};

impl Fields<'_> {
    /// Takes `messages`, and if they are there, every other field that shapes their prompt.
    pub fn turn(&mut self) -> Result<Option<Turn>, String> {
        let Some(messages) =
            self.take_list("messages", "a list of objects with a role and a content")?
        else {
            return Ok(None);
        };
        let turn = Turn::whole(self.options()?, messages);
        let continues = self.take("continue_final_message", "true or false")?;
        match (
            continues,
            self.take("add_generation_prompt", "true or false")?,
        ) {
            (Some(true), Some(true)) => {
                Err("continue_final_message and add_generation_prompt cannot both be true".into())
            }
            (Some(true), _) => Ok(Some(turn.continue_final_message())),
            (_, Some(false)) => Ok(Some(turn.without_generation_prompt())),
            _ => Ok(Some(turn)),
        }
    }

    /// Takes the tools and the template's arguments.
    fn options(&mut self) -> Result<SessionOptions, String> {
        let mut options = SessionOptions::default();
        let tools: Option<Vec<Tool>> = self.take("tools", "a list of functions")?;
        for tool in tools.unwrap_or_default() {
            options = options.tool(tool);
        }
        let functions: Option<Vec<WireFunction>> = self.take("functions", "a list of functions")?;
        for function in functions.unwrap_or_default() {
            options = options.tool(function.into());
        }
        let effort = self.take("reasoning_effort", "a string")?;
        self.template_options(options, effort)
    }

    /// Takes what shapes the prompt in every dialect.
    pub(crate) fn template_options(
        &mut self,
        mut options: SessionOptions,
        effort: Option<String>,
    ) -> Result<SessionOptions, String> {
        options = options.overflow(
            match self.take::<String>("truncation", "a string")?.as_deref() {
                None | Some("disabled") => Overflow::Error,
                Some("auto") => Overflow::Truncate,
                Some(_) => return Err("truncation must be auto or disabled".into()),
            },
        );
        // Templates have one switch or the other. `chat_template_kwargs` can override both.
        if let Some(effort) = effort {
            options = options
                .template_argument("enable_thinking", effort != "none")
                .template_argument("reasoning_effort", effort);
        }
        let arguments: Option<Map<String, Value>> =
            self.take("chat_template_kwargs", "an object")?;
        for (name, value) in arguments.unwrap_or_default() {
            options = options.template_argument(name, value);
        }
        Ok(options)
    }
}
