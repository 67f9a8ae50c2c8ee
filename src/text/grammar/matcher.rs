//! Compiles a reply's grammar and computes its masks, on worker pools and within a memory budget.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use actorlm_actors::{GrammarMatcher, MaskRequest, Masks, MemoryBudget, Reservation};
use llguidance::api::{StopReason, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{ParserFactory, TokenParser};
use parking_lot::Mutex;

use super::{GrammarSpec, refused};
use crate::Error;
use crate::runtime::workers::{Cancellation, QUICK_JOB, WorkerPool};
use crate::text::TextProcessor;

/// A grammar that is estimated to take longer to compile is refused.
const MAX_COMPILE_TIME: Duration = Duration::from_secs(1);
const ESTIMATE_NANOS_PER_BYTE: u64 = 200;
/// A lexer state takes a kilobyte or two, for as long as its reply lasts.
const MAX_LEXER_STATES: usize = 50_000;
/// The memory of one grammar, and of all whose replies are in progress.
const MAX_GRAMMAR_BYTES: usize = 128 << 20;
const MIN_BUDGET_BYTES: usize = 2 * MAX_GRAMMAR_BYTES;
/// What llguidance's parser keeps, beside its lexer: for each Earley item, and for each byte of the grammar.
const BYTES_PER_ITEM: usize = 16;
const BYTES_PER_SOURCE_BYTE: usize = 32;
/// Grammars over this size leave a quarter of the budget to the smaller ones.
const LARGE_GRAMMAR_BYTES: usize = 4 << 20;
/// Where text is forced, only the few tokens that begin it are allowed. With more, none is looked for.
const MAX_SPELLINGS: u32 = 24;
const MAX_FORCED_BYTES: usize = 128;

/// What all grammars of one model share.
pub(in crate::text) struct Grammars {
    /// Made when it is first needed.
    factory: OnceLock<Result<ParserFactory, Error>>,
    /// Masks have threads of their own, so that no running reply waits for a new one to compile.
    compilers: WorkerPool,
    maskers: WorkerPool,
    budget: Arc<MemoryBudget>,
}

impl Grammars {
    pub fn new() -> Self {
        let share_of_memory = (actorlm_backends::host_memory_bytes() / 16) as usize;
        Self {
            factory: OnceLock::new(),
            compilers: WorkerPool::new("actorlm-grammar"),
            maskers: WorkerPool::sparing("actorlm-mask"),
            budget: MemoryBudget::new(share_of_memory.max(MIN_BUDGET_BYTES)),
        }
    }
}

/// The state of one reply's grammar.
struct Matcher {
    parser: TokenParser,
    source_bytes: usize,
    /// The Earley items that the reply so far has added.
    items: usize,
    memory: Reservation,
    /// How long the latest mask took, which is the estimate for the next.
    mask_time: Duration,
}

impl Matcher {
    fn compile(text: &TextProcessor, spec: &GrammarSpec) -> Result<Self, Error> {
        let factory = text.grammars.factory.get_or_init(|| factory(text));
        let factory = factory.as_ref().map_err(Error::clone)?;
        let lark = spec.lark(&text.chat_format).map_err(refused)?;
        let source_bytes = lark.len();
        let mut parser = factory
            .create_parser(TopLevelGrammar::from_lark(lark))
            .map_err(refused)?;
        parser.start_without_prompt();
        Ok(Self {
            parser,
            source_bytes,
            items: 0,
            memory: text.grammars.budget.empty_reservation(),
            mask_time: Duration::ZERO,
        })
    }

    /// The mask after `sampled`, and if the grammar then forces some text, up to `max_forced` of its tokens with their masks.
    fn next_masks(
        &mut self,
        text: &TextProcessor,
        sampled: &[u32],
        max_forced: usize,
    ) -> Result<Masks, Error> {
        let mask = self.next_mask(text, sampled)?;
        let allowed: u32 = mask.iter().map(|word| word.count_ones()).sum();
        let mut answer = Masks {
            masks: vec![mask],
            compute_time: self.mask_time,
            forced: Vec::new(),
        };
        if max_forced > 0
            && allowed <= MAX_SPELLINGS
            && self.parser.stop_reason() == StopReason::NotStopped
        {
            // A draft that fails is only left out, so that no reply depends on whether it was asked for.
            let _ = self.add_forced(text, max_forced, &mut answer);
        }
        Ok(answer)
    }

    /// This works on copies of the parser, for the same reason.
    fn add_forced(
        &self,
        text: &TextProcessor,
        max_forced: usize,
        answer: &mut Masks,
    ) -> Result<(), Error> {
        let mut bytes = self.parser.clone().force_bytes();
        bytes.truncate(MAX_FORCED_BYTES);
        let mut forced =
            text.encode(bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid()))?;
        // The model may join the last token with the text that it chooses next.
        forced.pop();
        forced.truncate(max_forced);
        let mut parser = self.parser.clone();
        for token in forced {
            consume(&mut parser, token)?;
            answer.masks.push(mask_of(&mut parser, text.vocab_size)?);
            answer.forced.push(token);
        }
        Ok(())
    }

    fn next_mask(&mut self, text: &TextProcessor, sampled: &[u32]) -> Result<Vec<u32>, Error> {
        let started = Instant::now();
        let parser = &mut self.parser;
        for &token in sampled {
            let before = parser.parser.stats().all_items;
            consume(parser, token)?;
            self.items += parser.parser.stats().all_items.saturating_sub(before);
        }
        let mask = mask_of(parser, text.vocab_size)?;
        self.mask_time = started.elapsed();
        self.charge(&text.grammars.budget)?;
        Ok(mask)
    }

    fn charge(&mut self, budget: &MemoryBudget) -> Result<(), Error> {
        let bytes = self.parser.parser.lexer_stats().num_bytes
            + BYTES_PER_ITEM * self.items
            + BYTES_PER_SOURCE_BYTE * self.source_bytes;
        if bytes > MAX_GRAMMAR_BYTES {
            return Err(refused(format!(
                "its grammar takes more than {} MiB",
                MAX_GRAMMAR_BYTES >> 20
            )));
        }
        let limit = budget.limit();
        let crowds_out_others = bytes > LARGE_GRAMMAR_BYTES.max(self.memory.bytes())
            && budget.used() + bytes - self.memory.bytes() > limit / 4 * 3;
        if crowds_out_others || !self.memory.try_resize(bytes) {
            return Err(Error::GrammarBudget { limit });
        }
        Ok(())
    }
}

fn consume(parser: &mut TokenParser, token: u32) -> Result<(), Error> {
    parser.consume_token(token).map_err(refused)?;
    parser.check_stop().map(drop).map_err(refused)
}

fn mask_of(parser: &mut TokenParser, vocab_size: usize) -> Result<Vec<u32>, Error> {
    let mask = match parser.stop_reason() {
        StopReason::NotStopped => parser.compute_mask().map_err(refused)?,
        _ => parser.token_env.tok_trie().eos_token_set(),
    };
    let mut mask = mask.as_slice().to_vec();
    mask.resize(vocab_size.div_ceil(32), 0);
    Ok(mask)
}

/// The vocabulary as llguidance needs it. Delimiters count as special, so that no text can hold one.
fn factory(text: &TextProcessor) -> Result<ParserFactory, Error> {
    let mut vocabulary = text.token_bytes()?.to_vec();
    for (token, bytes) in (0..).zip(&mut vocabulary) {
        if (text.chat_format.delimiter(token).is_some() || text.end_tokens.contains(&token))
            && bytes.first() != Some(&TokTrie::SPECIAL_TOKEN_MARKER)
        {
            bytes.insert(0, TokTrie::SPECIAL_TOKEN_MARKER);
        }
    }
    let ends: Vec<u32> = text
        .end_tokens
        .iter()
        .copied()
        .filter(|&token| (token as usize) < vocabulary.len())
        .collect();
    let end = *ends
        .first()
        .ok_or_else(|| refused("the model has no end-of-sequence token"))?;
    let trie = TokTrie::from(&TokRxInfo::new(vocabulary.len() as u32, end), &vocabulary)
        .with_eos_tokens(&ends);
    let mut factory =
        ParserFactory::new_simple(&(Arc::new(ApproximateTokEnv::new(trie)) as TokEnv))
            .map_err(refused)?;
    let limits = factory.quiet().limits_mut();
    limits.verbose_errors = false;
    limits.max_lexer_states = MAX_LEXER_STATES;
    Ok(factory)
}

/// Compiles `spec`. A grammar that is too costly, or cannot even begin, is refused before the
/// session is touched.
pub(in crate::text) async fn compile(
    text: Arc<TextProcessor>,
    spec: GrammarSpec,
) -> Result<GrammarMatcher, Error> {
    let compilers = &text.grammars.compilers;
    let spec = Arc::new(spec);
    let measured = spec.clone();
    let for_estimate = text.clone();
    let reading_time = Duration::from_nanos(ESTIMATE_NANOS_PER_BYTE * spec.source_bytes() as u64);
    let nanos = compilers
        .run(reading_time, move |_| {
            measured
                .compile_cost(&for_estimate.chat_format)
                .map_err(refused)
        })
        .await?;
    let estimate = Duration::try_from_secs_f64(nanos / 1e9).ok();
    let estimate = estimate.filter(|estimate| *estimate <= MAX_COMPILE_TIME).ok_or_else(|| {
        refused("it would take too long to compile, for its optional items, character classes, alternatives or multipleOf")
    })?;

    let for_job = text.clone();
    let compile = move |cancellation: &Cancellation| {
        let mut matcher = Matcher::compile(&for_job, &spec)?;
        cancellation.check()?;
        let first_mask = matcher.next_mask(&for_job, &[])?;
        Ok((matcher, first_mask))
    };
    let (matcher, first_mask) = compilers.run(estimate, compile).await?;

    let matcher = Arc::new(Mutex::new(matcher));
    let request = move |request: MaskRequest| {
        // A mask for a large vocabulary often takes a whole quick job's time, and is not slow for that.
        let estimate = matcher.lock().mask_time.saturating_sub(QUICK_JOB);
        let matcher = Arc::downgrade(&matcher);
        let for_job = text.clone();
        let job = move || {
            let matcher = matcher.upgrade().ok_or(Error::Cancelled)?;
            matcher
                .lock()
                .next_masks(&for_job, &request.tokens, request.max_forced)
        };
        text.grammars.maskers.spawn(estimate, job, request.answer);
    };
    Ok(GrammarMatcher {
        first_mask,
        request: Box::new(request),
    })
}
