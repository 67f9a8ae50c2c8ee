//! One simulated caller. It keeps its own copy of the history, which the session must match.

use std::time::Duration;

use actorlm::{Error, Runtime, Sampling, Session};

use crate::ledger::{Ledger, Record};

/// How many of an agent's generations are kept for replay, chosen evenly from all of them.
const KEPT_RECORDS: usize = 2;
/// A session is closed once its history is longer than this.
const LIFE_TOKENS: usize = 600;

pub struct Agent {
    runtime: Runtime,
    index: usize,
    random: fastrand::Rng,
    history: Vec<u32>,
    generations: usize,
    ledger: Ledger,
}

impl Agent {
    pub fn new(runtime: Runtime, index: usize, random: fastrand::Rng) -> Self {
        Self {
            runtime,
            index,
            random,
            history: Vec::new(),
            generations: 0,
            ledger: Ledger::default(),
        }
    }

    /// Works through one session after another for as long as `goes_on`.
    pub async fn live(mut self, goes_on: impl Fn() -> bool + Sync) -> Ledger {
        while goes_on() {
            if let Err(failure) = self.live_one_session(&goes_on).await {
                self.ledger
                    .violation(format_args!("agent {} got: {failure}", self.index));
                break;
            }
        }
        self.ledger
    }

    async fn live_one_session(
        &mut self,
        goes_on: &(impl Fn() -> bool + Sync),
    ) -> Result<(), Error> {
        let session = self.runtime.spawn().await?;
        self.history.clear();
        while goes_on() && self.history.len() < LIFE_TOKENS {
            let outcome = match self.random.u8(..8) {
                0 => self.send_nonsense(&session).await,
                1 | 2 => self.append(&session).await,
                _ => self.generate(&session).await,
            };
            self.ledger.summary.operations += 1;
            if session.history().await? != self.history {
                self.ledger.violation(format_args!(
                    "agent {}'s history is not {:?}",
                    self.index, self.history
                ));
                break;
            }
            match outcome {
                Err(Error::ContextOverflow { .. } | Error::KvOverflow { .. }) => break,
                other => other?,
            }
        }
        session.close().await.map(drop)
    }

    fn tokens(&mut self) -> Vec<u32> {
        let longest = if self.random.u8(..8) == 0 { 300 } else { 20 };
        (0..self.random.usize(1..longest))
            .map(|_| self.random.u32(..self.runtime.vocab_size() as u32))
            .collect()
    }

    async fn append(&mut self, session: &Session) -> Result<(), Error> {
        let tokens = self.tokens();
        session.append(&tokens).await?;
        self.history.extend(tokens);
        Ok(())
    }

    async fn send_nonsense(&mut self, session: &Session) -> Result<(), Error> {
        self.ledger.summary.faults += 1;
        let unknown = session.append([0, u32::MAX]).await;
        let undefined = session
            .complete([0], Sampling::with_temperature(f32::NAN))
            .await;
        if unknown.is_ok() || undefined.is_ok() {
            self.ledger.violation(format_args!(
                "agent {}'s bad request was accepted",
                self.index
            ));
        }
        Ok(())
    }

    async fn generate(&mut self, session: &Session) -> Result<(), Error> {
        let (prompt, max_tokens) = (self.tokens(), self.random.usize(1..100));
        let sampling = match self.random.u8(..3) {
            0 => Sampling::greedy(),
            1 => Sampling::with_temperature(0.8).top_p(0.9),
            _ => Sampling::with_temperature(1.0)
                .top_k(40)
                .repetition_penalty(1.2)
                .frequency_penalty(0.3),
        };
        let sampling = sampling.seed(self.random.u64(..)).max_tokens(max_tokens);
        let (cancel_at, stall_at) = (
            self.random.usize(..4 * max_tokens),
            self.random.usize(..8 * max_tokens),
        );

        let mut reply = session.complete(&prompt, sampling.clone()).await?;
        let mut pieces = Vec::new();
        while pieces.len() < cancel_at
            && let Some(piece) = reply.next().await
        {
            pieces.push(piece?);
            if pieces.len() == stall_at {
                self.ledger.summary.faults += 1;
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        }
        self.ledger.summary.faults += u64::from(
            pieces
                .last()
                .is_none_or(|piece| piece.finish_reason.is_none()),
        );
        self.history.extend(prompt);
        let record = Record {
            agent: self.index,
            history: self.history.clone(),
            sampling,
            pieces,
        };
        self.history
            .extend(record.pieces.iter().map(|piece| piece.token));
        if !record.pieces.is_empty() {
            self.keep(record);
        }
        Ok(())
    }

    /// Reservoir sampling, so that memory does not grow with the duration.
    fn keep(&mut self, record: Record) {
        self.generations += 1;
        let records = &mut self.ledger.records;
        if records.len() < KEPT_RECORDS {
            records.push(record);
        } else if let Some(slot) = records.get_mut(self.random.usize(..self.generations)) {
            *slot = record;
        }
    }
}
