//! One simulated caller. It keeps its own copy of the history, which the session must match.

use std::path::PathBuf;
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
    /// Where its snapshots go.
    file: PathBuf,
    random: fastrand::Rng,
    history: Vec<u32>,
    generations: usize,
    ledger: Ledger,
}

impl Agent {
    pub fn new(runtime: Runtime, index: usize, file: PathBuf, random: fastrand::Rng) -> Self {
        Self {
            file,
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
        let mut session = loop {
            // Another agent's fork can take the last place for a moment.
            match self.runtime.spawn().await {
                Err(Error::TooManySessions { .. }) => tokio::task::yield_now().await,
                spawned => break spawned?,
            }
        };
        self.history.clear();
        while goes_on() && self.history.len() < LIFE_TOKENS {
            let outcome = match self.random.u8(..16) {
                0 => self.send_nonsense(&session).await,
                1..4 => self.append(&session).await,
                4 => self.rewind(&session).await,
                5 => self.move_on(&mut session).await,
                6 => self.disturb(&session).await,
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

    /// Often the start of one of a few texts, so that sessions begin alike.
    fn tokens(&mut self) -> Vec<u32> {
        let longest = if self.random.u8(..8) == 0 { 300 } else { 20 };
        let seed = if self.random.bool() {
            self.random.u64(..3)
        } else {
            self.random.u64(..)
        };
        let mut text = fastrand::Rng::with_seed(seed);
        (0..self.random.usize(1..longest))
            .map(|_| text.u32(..self.runtime.vocab_size() as u32))
            .collect()
    }

    async fn rewind(&mut self, session: &Session) -> Result<(), Error> {
        self.history
            .truncate(self.random.usize(..=self.history.len()));
        session.rewind(self.history.len()).await
    }

    /// Goes on in a fork of the session, or in a copy that has been through a file.
    async fn move_on(&mut self, session: &mut Session) -> Result<(), Error> {
        let next = if self.random.u8(..4) > 0 {
            session.fork().await
        } else {
            session.save(&self.file).await?;
            self.runtime.load(&self.file).await
        };
        match next {
            Err(Error::TooManySessions { .. }) => Ok(()),
            next => {
                // The old one writes to any page that the two share, and must not disturb the new one.
                let old = std::mem::replace(session, next?);
                let (appended, closed) = (old.append([0, 0]).await, old.close().await);
                appended.and(closed).map(drop)
            }
        }
    }

    async fn disturb(&mut self, session: &Session) -> Result<(), Error> {
        self.ledger.summary.faults += 1;
        let admin = self.runtime.admin();
        match self.random.u8(..4) {
            0 => admin.crash(session.id()).await,
            1 => admin.restart(session.id()).await,
            _ => admin.park(session.id()).await,
        }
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
        let (mut pieces, kill_at) = (Vec::new(), self.random.usize(..40 * max_tokens));
        while pieces.len() < cancel_at
            && let Some(piece) = reply.next().await
        {
            if matches!(piece, Err(Error::Restarted)) && pieces.len() >= kill_at {
                return Ok(());
            }
            pieces.push(piece?);
            if pieces.len() == kill_at {
                self.ledger.summary.faults += 1;
                self.runtime.admin().restart(session.id()).await?;
            }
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
