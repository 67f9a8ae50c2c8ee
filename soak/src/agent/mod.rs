//! One simulated caller. It knows what its session's history may be after each operation, and checks that it is.

mod acts;

use std::sync::Arc;
use std::time::Duration;

use crate::ledger::{Check, Trace};
use crate::oracle::Generation;
use crate::run::Run;
use crate::target::{Cause, Refusal, Token};
use crate::workload::Op;

const POLL: Duration = Duration::from_millis(2);

enum Trouble {
    Refused(Refusal),
    Broke(Check, String),
}

impl From<Refusal> for Trouble {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

/// A history that the session may have.
#[derive(Clone)]
struct Possible {
    tokens: Vec<u32>,
    /// A server may have taken this many more from a reply than its client saw.
    unseen: usize,
}

pub struct Agent {
    run: Arc<Run>,
    index: usize,
    /// Empty while it has none.
    session: String,
    history: Vec<u32>,
    /// What the running operation may leave, if it is cut off.
    possible: Vec<Possible>,
    /// What a restart may bring back, as a reply that was hung up on is not acknowledged.
    unacknowledged: Vec<Possible>,
    /// The count of outages when its history was last checked.
    epoch: u64,
    was_killed: bool,
    trace: Trace,
    /// Of the running operation.
    generated: Vec<Token>,
}

impl Agent {
    pub fn new(run: Arc<Run>, index: usize) -> Self {
        Self {
            epoch: run.epoch(),
            run,
            index,
            session: String::new(),
            history: Vec::new(),
            possible: Vec::new(),
            unacknowledged: Vec::new(),
            was_killed: false,
            trace: Trace {
                agent: Some(index),
                operations: Vec::new(),
            },
            generated: Vec::new(),
        }
    }

    pub fn report(&self, check: Check, what: impl std::fmt::Display) {
        self.run.ledger.lock().violation(
            check,
            format!("agent {}: {what}", self.index),
            self.trace.clone(),
        );
    }

    /// Performs and checks one operation, and gives what it generated.
    pub async fn perform(&mut self, op: Op) -> Vec<u32> {
        if self.session.is_empty() && !matches!(op, Op::Open) {
            Box::pin(self.perform(Op::Open)).await;
            if self.session.is_empty() {
                return Vec::new();
            }
        }
        let op = Arc::new(op);
        self.trace.operations.retain(|_| !matches!(*op, Op::Open));
        self.trace.operations.push(op.clone());
        let before = self.history.clone();
        self.possible = vec![exactly(before.clone())];
        self.generated = Vec::new();
        self.was_killed = false;
        let outcome = self.apply(&op).await;
        self.run.ledger.lock().count(|tally| tally.operations += 1);
        if let Err(trouble) = self.settle(outcome, &before).await {
            match trouble {
                Trouble::Broke(check, what) => self.report(check, what),
                Trouble::Refused(refusal) => self.report(
                    Check::Isolation,
                    format!("no fault explains this: {refusal}"),
                ),
            }
            self.leave().await;
        } else if let (Op::Generate { text, style, .. }, false) = (&*op, self.generated.is_empty())
        {
            let history = [before, text.tokens(self.run.vocab_size)].concat();
            let generation = Generation {
                history,
                style: *style,
                tokens: self.generated.clone(),
                trace: self.trace.clone(),
            };
            self.run.oracle.check(generation, self.run.ledger.clone());
        }
        self.generated.iter().map(|token| token.id).collect()
    }

    /// Closes its session, in a run that has no outages.
    pub async fn close(&mut self) {
        let session = std::mem::take(&mut self.session);
        let _ = self.call(|| self.run.target.close(&session)).await;
    }

    /// Closes all of its sessions.
    pub async fn leave(&mut self) {
        self.session.clear();
        self.history.clear();
        self.run.calm().await;
        let _ = self.close_strays().await;
    }

    /// A call that was cut off may have opened a session that nobody knows of.
    async fn close_strays(&self) -> Result<(), Trouble> {
        for name in self
            .call(|| self.run.target.sessions_of(self.index))
            .await?
        {
            if name != self.session {
                let _ = self.call(|| self.run.target.close(&name)).await;
            }
        }
        Ok(())
    }

    async fn timely<T>(&self, work: impl Future<Output = T>) -> Result<T, Trouble> {
        let late = |_| {
            Trouble::Broke(
                Check::Wait,
                format!("it waited longer than {:?}", self.run.max_wait),
            )
        };
        tokio::time::timeout(self.run.max_wait, work)
            .await
            .map_err(late)
    }

    async fn call<T, F: Future<Output = Result<T, Refusal>>>(
        &self,
        call: impl Fn() -> F,
    ) -> Result<T, Trouble> {
        let retrying = async {
            loop {
                match call().await {
                    Err(Refusal {
                        cause: Cause::Busy, ..
                    }) if self.run.target.is_remote() => tokio::time::sleep(POLL).await,
                    outcome => return outcome,
                }
            }
        };
        Ok(self.timely(retrying).await??)
    }

    fn is_excused(&self, cause: Cause) -> bool {
        let ledger = &mut *self.run.ledger.lock();
        let owed = match cause {
            Cause::Restarted => return self.was_killed,
            Cause::Row => &mut ledger.owed_rows,
            Cause::Allocation => &mut ledger.owed_allocations,
            _ => return false,
        };
        owed.checked_sub(1).map(|fewer| *owed = fewer).is_some()
    }

    /// Works out what the history may be now, and compares.
    async fn settle(
        &mut self,
        outcome: Result<(), Trouble>,
        before: &[u32],
    ) -> Result<(), Trouble> {
        match outcome {
            Ok(()) => {}
            Err(Trouble::Refused(_)) if self.run.is_disturbed(self.epoch) => {}
            Err(Trouble::Refused(refusal)) if self.is_excused(refusal.cause) => {
                self.possible = vec![exactly(before.into())]
            }
            Err(trouble) => return Err(trouble),
        }
        loop {
            let was_disturbed = self.run.is_disturbed(self.epoch);
            let epoch = self.run.calm().await;
            match self.compare(was_disturbed || epoch != self.epoch).await {
                Err(_) if self.run.is_disturbed(epoch) => {}
                Ok(()) if self.run.is_disturbed(epoch) => {
                    self.possible = vec![exactly(self.history.clone())]
                }
                outcome => {
                    self.epoch = epoch;
                    return outcome;
                }
            }
        }
    }

    async fn compare(&mut self, after_outage: bool) -> Result<(), Trouble> {
        let run = self.run.clone();
        if after_outage {
            self.possible.extend(self.unacknowledged.clone());
            self.close_strays().await?;
        }
        if self.session.is_empty() {
            return Ok(());
        }
        let is_unsure = self.possible.len() > 1 || self.possible[0].unseen > 0;
        let settled = async || {
            while is_unsure && run.target.is_busy(&self.session).await? {
                tokio::time::sleep(POLL).await;
            }
            run.target.history(&self.session).await
        };
        let history = match self.timely(settled()).await? {
            Err(_) if after_outage && !run.target.keeps(self.index) => {
                self.leave().await;
                return Ok(());
            }
            history => history?,
        };
        let fits = |possible: &Possible| {
            history.starts_with(&possible.tokens)
                && history.len() <= possible.tokens.len() + possible.unseen
        };
        if !self.possible.iter().any(fits) {
            let expected = &self.possible[self.possible.len() - 1].tokens;
            let same = history
                .iter()
                .zip(expected)
                .take_while(|(a, b)| a == b)
                .count();
            let what = format!(
                "its history has {} tokens where {} were acknowledged, and they differ from {same} on",
                history.len(),
                expected.len()
            );
            return Err(Trouble::Broke(Check::History, what));
        }
        self.history = history;
        Ok(())
    }
}

fn exactly(tokens: Vec<u32>) -> Possible {
    Possible { tokens, unseen: 0 }
}
