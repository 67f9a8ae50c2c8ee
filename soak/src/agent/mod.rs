//! One simulated caller. It knows what its session's history may be after each operation, and checks that it is.

mod operations;

use std::sync::Arc;
use std::time::Duration;

use actorlm::Image;

use crate::oracle::Generation;
use crate::results::{Check, Trace};
use crate::run::Run;
use crate::target::{CallError, Cause, Token};
use crate::workload::Op;

const POLL: Duration = Duration::from_millis(2);

enum AgentError {
    Call(CallError),
    Violated(Check, String),
}

impl From<CallError> for AgentError {
    fn from(call_error: CallError) -> Self {
        Self::Call(call_error)
    }
}

/// A history that the session may have.
#[derive(Clone)]
struct PossibleHistory {
    tokens: Vec<u32>,
    /// A server may have taken this many more from a reply than its client saw.
    unseen: usize,
}

pub struct Agent {
    run: Arc<Run>,
    index: usize,
    /// The session's name, which is empty while the agent has none.
    session: String,
    history: Vec<u32>,
    /// The seed of the latest picture that it has shown.
    picture: Option<u64>,
    /// What the running operation may leave, if it is cut off.
    possible: Vec<PossibleHistory>,
    /// What a restart may bring back, as a reply that was hung up on is not acknowledged.
    unacknowledged: Vec<PossibleHistory>,
    /// The count of outages when its history was last checked.
    epoch: u64,
    was_killed: bool,
    trace: Trace,
    /// The tokens that the running operation has yielded.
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
            picture: None,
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
        self.run.results.lock().violation(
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
        if matches!(*op, Op::Open) {
            self.trace.operations.clear();
        }
        self.trace.operations.push(op.clone());
        let before = self.history.clone();
        self.possible = vec![exactly(before.clone())];
        self.generated = Vec::new();
        self.was_killed = false;
        let outcome = self.apply(&op).await;
        if let Some(bug) = self.run.replayed_bug {
            let _ = crate::faults::plant_once(&self.run, bug).await;
        }
        self.run
            .results
            .lock()
            .count(|counters| counters.operations += 1);
        if let Err(error) = self.check_outcome(outcome, &before).await {
            match error {
                AgentError::Violated(check, what) => self.report(check, what),
                AgentError::Call(call_error) => self.report(
                    Check::Isolation,
                    format!("no fault explains this: {call_error}"),
                ),
            }
            self.leave().await;
        } else if let (Op::Generate { style, .. } | Op::Look { style, .. }, false) =
            (&*op, self.generated.is_empty())
        {
            let history = match &*op {
                Op::Generate { text, .. } => [before, text.tokens(self.run.vocab_size)].concat(),
                _ => self.shown().expect("it has been shown").1.into(),
            };
            let generation = Generation {
                picture: self.picture_in(&history),
                history,
                style: *style,
                tokens: self.generated.clone(),
                trace: self.trace.clone(),
            };
            self.run.oracle.check(generation, self.run.results.clone());
        }
        self.generated.iter().map(|token| token.id).collect()
    }

    fn shown(&self) -> Option<(Image, &[u32])> {
        self.run.pictures.get(self.picture?)
    }

    /// The picture that a history of its session begins with, and the length of its prompt.
    fn picture_in(&self, history: &[u32]) -> Option<(Image, usize)> {
        let (image, prompt) = self.shown()?;
        history.starts_with(prompt).then_some((image, prompt.len()))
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
        // An outage may cut the calls off, also just after the run has ended.
        loop {
            let epoch = self.run.wait_for_recovery().await;
            let _ = self.close_strays().await;
            if !self.run.had_outage_since(epoch) {
                return;
            }
        }
    }

    /// A call that was cut off may have opened a session that nobody knows of.
    async fn close_strays(&self) -> Result<(), AgentError> {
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

    async fn with_timeout<T>(&self, work: impl Future<Output = T>) -> Result<T, AgentError> {
        let late = |_| {
            AgentError::Violated(
                Check::Wait,
                format!("it waited longer than {:?}", self.run.max_wait),
            )
        };
        tokio::time::timeout(self.run.max_wait, work)
            .await
            .map_err(late)
    }

    async fn call<T, F: Future<Output = Result<T, CallError>>>(
        &self,
        call: impl Fn() -> F,
    ) -> Result<T, AgentError> {
        let retrying = async {
            loop {
                match call().await {
                    Err(CallError {
                        cause: Cause::Busy, ..
                    }) if self.run.target.is_remote() => tokio::time::sleep(POLL).await,
                    outcome => return outcome,
                }
            }
        };
        Ok(self.with_timeout(retrying).await??)
    }

    /// Whether an injected fault explains a failure. Each fault explains only one.
    fn is_excused(&self, cause: Cause) -> bool {
        let results = &mut *self.run.results.lock();
        let pending = match cause {
            Cause::Restarted => return self.was_killed,
            Cause::Row => &mut results.pending_row_faults,
            Cause::Allocation => &mut results.pending_allocation_faults,
            _ => return false,
        };
        if *pending == 0 {
            return false;
        }
        *pending -= 1;
        true
    }

    /// Works out what the history may be now, and compares.
    async fn check_outcome(
        &mut self,
        outcome: Result<(), AgentError>,
        before: &[u32],
    ) -> Result<(), AgentError> {
        match outcome {
            Ok(()) => {}
            Err(AgentError::Call(_)) if self.run.had_outage_since(self.epoch) => {}
            Err(AgentError::Call(call_error)) if self.is_excused(call_error.cause) => {
                self.possible = vec![exactly(before.into())]
            }
            Err(error) => return Err(error),
        }
        loop {
            let had_outage = self.run.had_outage_since(self.epoch);
            let epoch = self.run.wait_for_recovery().await;
            match self.compare(had_outage || epoch != self.epoch).await {
                Err(_) if self.run.had_outage_since(epoch) => {}
                Ok(()) if self.run.had_outage_since(epoch) => {
                    self.possible = vec![exactly(self.history.clone())]
                }
                outcome => {
                    self.epoch = epoch;
                    return outcome;
                }
            }
        }
    }

    async fn compare(&mut self, after_outage: bool) -> Result<(), AgentError> {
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
        let history = match self.with_timeout(settled()).await? {
            Err(_) if after_outage && !run.target.is_durable(self.index) => {
                self.leave().await;
                return Ok(());
            }
            history => history?,
        };
        let fits = |possible: &PossibleHistory| {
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
            return Err(AgentError::Violated(Check::History, what));
        }
        self.history = history;
        Ok(())
    }
}

fn exactly(tokens: Vec<u32>) -> PossibleHistory {
    PossibleHistory { tokens, unseen: 0 }
}
