//! Fits a conversation into the context, by its overflow policy. `chat/overflow.rs` says where it may be cut.

use std::sync::Arc;

use actorlm_actors::ImageSpan;

use super::data::SessionData;
use super::transaction::Transaction;
use crate::chat::conversation::{Conversation, PromptEnding};
use crate::chat::counted::Counted;
use crate::chat::overflow::Summary;
use crate::text::{BlockIndex, ChatPrompt, PreviousPrompt, TextProcessor};
use crate::{Error, Message, Overflow, Role, Runtime, Sampling, Session, ToolChoice, Turn};

/// A truncated prompt leaves one part in this many of the context for the reply.
const REPLY_SHARE: usize = 8;
/// After so many cuts that turned out too early, only the last turn is kept.
const MAX_ATTEMPTS: usize = 8;
/// The most summaries for one turn. The last stands for all that is left, of which its writer sees only the end.
const MAX_SUMMARIES: usize = 16;
/// How often the messages of one part are halved so that its writer sees them all, and the length that is left alone.
const MAX_HALVINGS: usize = 64;
const MIN_HALVED_BYTES: usize = 64;
/// What an image counts for when the longest message is sought.
const IMAGE_BYTES: usize = 1024;
const MAX_SUMMARY_TOKENS: usize = 2048;
const SUMMARY_REQUEST: &str = "Summarise this conversation for someone who must go on with it and cannot see it. \
    Keep the goal, every name, number and decision that still matters, what has been done, and what is left to do. \
    Reply with the summary only.";

/// The tokens of what the model is shown.
pub(crate) struct FittedPrompt {
    pub tokens: Vec<u32>,
    pub images: Vec<ImageSpan>,
    pub blocks: BlockIndex,
    pub cut: usize,
}

/// What [`Session::compact`] has written.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Compaction {
    /// The summary, which is empty if there was nothing to summarise.
    pub summary: String,
    /// How many of the conversation's messages come before those that are still shown.
    pub messages: usize,
    /// The tokens that its writers read.
    pub prompt_tokens: usize,
    /// How many of those needed no computing.
    pub cached_tokens: usize,
    /// The tokens that they wrote.
    pub generated_tokens: usize,
}

/// The prompt for a history of at most `limit` tokens. It may be longer if no cut helps, and is then refused by the caller.
pub(crate) async fn fit_prompt(
    text: &Arc<TextProcessor>,
    conversation: &Conversation,
    ending: PromptEnding,
    previous: &PreviousPrompt,
    limit: usize,
    max_context: usize,
) -> Result<FittedPrompt, Error> {
    let encode = async |cut| {
        let shown = conversation.shown_from(cut);
        let ChatPrompt {
            tokens,
            images,
            blocks,
        } = text
            .encode_chat(&shown, ending, previous.clone(), limit.max(max_context))
            .await?;
        Ok(FittedPrompt {
            tokens,
            images,
            blocks,
            cut,
        })
    };
    let whole = conversation.first_cut();
    if conversation.overflow == Overflow::Error {
        return encode(whole).await;
    }
    let budget = limit - limit / REPLY_SHARE;
    let estimates = text.estimate_tail(conversation, budget).await?;
    let cuts = conversation.cuts();
    let mut next = match estimates.first == whole {
        true => Some(whole),
        false => conversation.steady_cut(&cuts, whole, &estimates),
    };
    for _ in 0..MAX_ATTEMPTS {
        let Some(cut) = next else { break };
        match encode(cut).await {
            Ok(prompt) if prompt.tokens.len() <= budget => return Ok(prompt),
            Ok(_) | Err(Error::ContextOverflow { .. }) => {}
            Err(failure) => return Err(failure),
        }
        next = conversation.steady_cut(&cuts, cut + 1, &estimates);
    }
    encode(cuts.last().copied().unwrap_or(whole)).await
}

/// What the writer of a summary is given: the messages before `cut`.
fn part_to_summarise(conversation: &Conversation, cut: usize) -> Conversation {
    let mut part = conversation.clone();
    part.messages.truncate(cut);
    part.turns.clear();
    part.overflow = Overflow::Truncate;
    let mut arguments = serde_json::Map::clone(&part.template_arguments);
    arguments.insert("enable_thinking".into(), false.into());
    part.template_arguments = Counted::new(arguments);
    part
}

/// A message without the middle half of its text and of its images.
fn halved(message: &Message) -> Message {
    let mut halved = message.clone();
    let content = &message.content;
    if content.len() > MIN_HALVED_BYTES {
        let [head, tail] =
            [1, 3].map(|quarters| content.floor_char_boundary(content.len() / 4 * quarters));
        halved.content = format!("{} [...] {}", &content[..head], &content[tail..]);
        halved.part_ends.clear();
    }
    let kept = message.images.len() / 2;
    halved
        .images
        .drain(kept.div_ceil(2)..message.images.len() - kept / 2);
    halved
}

impl Runtime {
    /// The token ids of the prompt that a new session would be given for this turn. It may be longer than the context, within the
    /// limits of [`tokenize_bounded`](Self::tokenize_bounded). Nothing is summarised: [`Overflow::Compact`] truncates here.
    pub async fn tokenize_chat(&self, turn: impl Into<Turn>) -> Result<Vec<u32>, Error> {
        let turn = turn.into().open(&Conversation::default());
        self.check_conversation(&turn.conversation)?;
        let limit = match turn.conversation.overflow {
            Overflow::Error => self.max_untrusted_tokens(),
            _ => self.engine.max_history(),
        };
        let previous = PreviousPrompt::default();
        let prompt = fit_prompt(
            self.text()?,
            &turn.conversation,
            turn.ending,
            &previous,
            limit,
            self.max_context(),
        );
        Ok(prompt.await?.tokens)
    }
}

impl Session {
    /// The longest history that the context, the KV budget and the session's own limit allow.
    pub(super) fn history_limit(&self) -> usize {
        let own = self.handle.policy().length_limits.max_history;
        self.runtime
            .engine
            .max_history()
            .min(own.unwrap_or(usize::MAX))
    }

    /// Has a fork summarise the whole conversation now, whatever the overflow policy. Later turns show the model the summary in place of
    /// those messages, which [`messages`](Self::messages) still gives. Calls that await their results are kept out of it.
    pub async fn compact(&self) -> Result<Compaction, Error> {
        let mut transaction = self.begin()?;
        self.check_token_rate()?;
        let mut conversation = self.data.conversation.lock().clone();
        let awaits_results = conversation
            .messages
            .last()
            .is_some_and(|last| last.role == Role::Tool || !last.tool_calls.is_empty());
        let cut = match awaits_results {
            true => conversation.cuts().pop().unwrap_or(0),
            false => conversation.messages.len(),
        };
        let compaction = self.summarise(&transaction, &mut conversation, cut).await?;
        self.runtime
            .reserve_growth(&self.data, &conversation, self.handle.history_len())
            .await?;
        let summary = conversation.summary;
        transaction
            .commit(None, |held| held.summary = summary.clone())
            .await?;
        Ok(compaction)
    }

    /// Summarises all but the last quarter of a context, once three quarters are full.
    pub(super) async fn compact_if_due(
        &self,
        transaction: &Transaction,
        conversation: &mut Conversation,
        ending: PromptEnding,
    ) -> Result<(), Error> {
        let limit = self.history_limit();
        let text = self.runtime.text()?;
        let shown = conversation.shown_from(conversation.first_cut());
        match text
            .encode_chat(&shown, ending, self.previous_prompt(), limit)
            .await
        {
            Ok(prompt) if prompt.tokens.len() <= limit / 4 * 3 => return Ok(()),
            Ok(_) | Err(Error::ContextOverflow { .. }) => {}
            Err(failure) => return Err(failure),
        }
        let estimates = text.estimate_tail(conversation, limit).await?;
        let kept = estimates
            .tails
            .iter()
            .filter(|&&tail| tail <= limit / 4)
            .count();
        let cuts = conversation.cuts();
        let fitting = cuts
            .iter()
            .find(|&&cut| cut + kept >= conversation.messages.len());
        if let Some(&cut) = fitting.or(cuts.last()) {
            match self.summarise(transaction, conversation, cut).await {
                // If the context is too short even to ask for a summary, the prompt is truncated.
                Ok(_) | Err(Error::ContextOverflow { .. }) => {}
                Err(failure) => return Err(failure),
            }
        }
        Ok(())
    }

    /// Replaces the summary by one that reaches to `end`, in as many parts as the context makes necessary.
    async fn summarise(
        &self,
        transaction: &Transaction,
        conversation: &mut Conversation,
        end: usize,
    ) -> Result<Compaction, Error> {
        let limit = self.history_limit();
        let mut compaction = Compaction::default();
        for round in 1..=MAX_SUMMARIES {
            if conversation.first_cut() >= end {
                break;
            }
            let cut = match round {
                MAX_SUMMARIES => end,
                _ => self.longest_part(conversation, end).await?,
            };
            let mut part = part_to_summarise(conversation, cut);
            if round < MAX_SUMMARIES {
                self.shorten_for_summary(&mut part).await?;
            }

            let reservation = self
                .runtime
                .reserve_session(&part, self.handle.history_len())
                .await?;
            let claim = transaction
                .claim
                .fork(SessionData::new(part, reservation))
                .await?;
            let fork = self.runtime.establish(claim).await?;
            let sampling = Sampling::greedy()
                .max_tokens((limit / REPLY_SHARE).clamp(1, MAX_SUMMARY_TOKENS))
                .tool_choice(ToolChoice::None);
            let turn = Turn::from(SUMMARY_REQUEST).open(&fork.data.conversation.lock());
            let mut writing = fork.start_turn(fork.begin()?, turn, sampling).await?;
            let reply = writing.read_to_end().await?;
            compaction.cached_tokens += writing.cached_tokens();
            compaction.prompt_tokens += reply.prompt_tokens;
            compaction.generated_tokens += reply.pieces.len();
            // A model that always reasons may not have come to its answer.
            let text = if reply.text.trim().is_empty() {
                reply.reasoning
            } else {
                reply.text
            };
            conversation.summary = Some(Summary::new(cut, text.trim()));
        }
        compaction.messages = conversation.first_cut();
        compaction.summary = conversation
            .summary
            .as_ref()
            .map_or("", Summary::text)
            .into();
        Ok(compaction)
    }

    /// Whether the writer of a summary would see all of a part.
    async fn is_shown_whole(&self, part: &Conversation) -> Result<bool, Error> {
        let turn = Turn::from(SUMMARY_REQUEST).open(part);
        let previous = self.previous_prompt();
        let prompt = fit_prompt(
            self.runtime.text()?,
            &turn.conversation,
            turn.ending,
            &previous,
            self.history_limit(),
            self.runtime.max_context(),
        );
        Ok(prompt.await?.cut == part.first_cut())
    }

    /// Takes the middle out of the longest messages, which truncation would otherwise hide from the summary's writer altogether.
    async fn shorten_for_summary(&self, part: &mut Conversation) -> Result<(), Error> {
        let first = part.first_cut();
        let length = |message: &Message| message.content.len() + IMAGE_BYTES * message.images.len();
        for _ in 0..MAX_HALVINGS {
            if self.is_shown_whole(part).await? {
                break;
            }
            let longest = part.messages[first..]
                .iter_mut()
                .max_by_key(|message| length(message));
            let Some(longest) = longest.filter(|message| length(message) > MIN_HALVED_BYTES) else {
                break;
            };
            *longest = Counted::new(halved(longest));
        }
        Ok(())
    }

    /// A late cut up to `end` whose part the writer of a summary sees whole, or else the first cut.
    async fn longest_part(&self, conversation: &Conversation, end: usize) -> Result<usize, Error> {
        let mut budget = self.history_limit();
        let mut cut = end;
        // Estimates leave out what the template adds, which is much where messages are short.
        for attempt in 0..MAX_ATTEMPTS {
            budget = budget / 4 * 3;
            let previous = cut;
            cut = self.cut_within(conversation, cut, budget).await?;
            let is_new = attempt == 0 || cut != previous;
            if is_new
                && self
                    .is_shown_whole(&part_to_summarise(conversation, cut))
                    .await?
            {
                break;
            }
        }
        Ok(cut)
    }

    /// The latest cut up to `end` before which about `budget` tokens are shown, or else the first cut.
    async fn cut_within(
        &self,
        conversation: &Conversation,
        end: usize,
        budget: usize,
    ) -> Result<usize, Error> {
        let first = conversation.first_cut();
        // Estimates go back from the end, so the messages are turned round.
        let mut reversed = conversation.clone();
        reversed.messages.truncate(end);
        reversed.messages[first..].reverse();
        let estimates = self
            .runtime
            .text()?
            .estimate_tail(&reversed, budget)
            .await?;
        let furthest = first + estimates.tails.len();
        let mut cuts = conversation.cuts();
        cuts.retain(|&cut| cut < end);
        cuts.push(end);
        Ok(*cuts
            .iter()
            .rfind(|&&cut| cut <= furthest)
            .unwrap_or(&cuts[0]))
    }
}
