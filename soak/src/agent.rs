//! One simulated caller. It knows what its session's history may be after each operation, and checks that it is.

use std::sync::Arc;
use std::time::{Duration, Instant};

use actorlm::serve::proto::actorlm::Sampling;
use futures_util::StreamExt;

use crate::ledger::{Check, Trace};
use crate::oracle::Generation;
use crate::run::Run;
use crate::target::{Cause, Order, Origin, Refusal, Token};
use crate::workload::{Mishap, Op, Style};

/// How long a stall or a pause lasts.
const HOLD: Duration = Duration::from_millis(100);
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
        (self.possible, self.generated, self.was_killed) =
            (vec![exactly(before.clone())], Vec::new(), false);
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

    /// Notes that the history is `tokens` from now on, also after a restart.
    fn acknowledge(&mut self, tokens: Vec<u32>) {
        self.possible = vec![exactly(tokens)];
        self.unacknowledged.clear();
    }

    fn fault(&self, kind: &'static str) {
        self.run.ledger.lock().fault(kind);
    }

    async fn apply(&mut self, op: &Op) -> Result<(), Trouble> {
        let (run, session) = (self.run.clone(), self.session.clone());
        let (target, file) = (&*run.target, format!("soak-{}", self.index));
        match op {
            Op::Open => {
                self.session.clear();
                self.history.clear();
                self.acknowledge(Vec::new());
                if !session.is_empty() {
                    self.call(|| target.close(&session)).await?;
                }
                self.session = self.call(|| target.open(self.index, Origin::Empty)).await?;
            }
            Op::Append { text, patience } => {
                self.append(text.tokens(run.vocab_size), *patience).await?
            }
            Op::Generate {
                text,
                style,
                max_tokens,
                mishap,
            } => {
                self.generate(text.tokens(run.vocab_size), *style, *max_tokens, *mishap)
                    .await?
            }
            Op::Rewind { percent } => {
                let kept = self.history
                    [..self.history.len() * usize::from(*percent.min(&100)) / 100]
                    .to_vec();
                self.possible.push(exactly(kept.clone()));
                self.call(|| target.rewind(&session, kept.len())).await?;
                self.acknowledge(kept);
            }
            Op::Fork => self.move_to(|| Origin::Fork(&session)).await?,
            Op::Reload if run.has_snapshots => {
                self.call(|| target.save(&session, &file)).await?;
                self.move_to(|| Origin::Snapshot(&file)).await?;
                self.call(|| target.delete_snapshot(&file)).await?;
            }
            Op::Reload => {}
            Op::LoadCorrupt { place } => {
                if let Some(path) = target.snapshot_path(&file) {
                    self.call(|| target.save(&session, &file)).await?;
                    crate::faults::corrupt(&path, *place).map_err(|cause| {
                        Trouble::Broke(
                            Check::History,
                            format!("its snapshot cannot be read: {cause}"),
                        )
                    })?;
                    self.fault("corrupt_snapshot");
                    must_refuse(
                        self.call(|| target.open(self.index, Origin::Snapshot(&file)))
                            .await,
                        Cause::Storage,
                        "a corrupt snapshot",
                    )?;
                }
            }
            Op::BadRequest => {
                self.fault("bad_request");
                let undefined = Sampling {
                    temperature: Some(f32::NAN),
                    ..Sampling::default()
                };
                must_refuse(
                    self.call(|| target.append(&session, vec![0, u32::MAX]))
                        .await,
                    Cause::Invalid,
                    "an unknown token",
                )?;
                must_refuse(
                    self.call(|| target.generate(&session, vec![0], undefined.clone()))
                        .await,
                    Cause::Invalid,
                    "a temperature of NaN",
                )?;
                must_refuse(
                    self.call(|| target.rewind(&session, self.history.len() + 1))
                        .await,
                    Cause::Invalid,
                    "a rewind past the end",
                )?;
            }
            Op::Suffer { mishap } => self.suffer(*mishap).await?,
            Op::Idle { millis } => tokio::time::sleep(Duration::from_millis(*millis)).await,
        }
        Ok(())
    }

    async fn move_to<'a>(&mut self, origin: impl Fn() -> Origin<'a>) -> Result<(), Trouble> {
        let run = self.run.clone();
        let new = self.call(|| run.target.open(self.index, origin())).await?;
        let old = std::mem::replace(&mut self.session, new);
        self.acknowledge(self.history.clone());
        // The old one writes to any page that the two share, which must not reach the new one.
        let written = self.call(|| run.target.append(&old, vec![0, 0])).await;
        self.call(|| run.target.close(&old)).await.and(written)
    }

    async fn append(&mut self, tokens: Vec<u32>, patience: Option<u64>) -> Result<(), Trouble> {
        let whole = [&self.history[..], &tokens].concat();
        self.possible.push(exactly(whole.clone()));
        // Nothing tells when a server has seen that a client gave up.
        let patience = patience
            .filter(|_| !self.run.target.is_remote())
            .map_or(Duration::MAX, Duration::from_micros);
        match tokio::time::timeout(
            patience,
            self.call(|| self.run.target.append(&self.session, tokens.clone())),
        )
        .await
        {
            Ok(appended) => appended.map(|()| self.acknowledge(whole)),
            Err(_) => {
                self.fault("abandoned_append");
                self.unacknowledged.extend(self.possible.pop());
                Ok(())
            }
        }
    }

    async fn suffer(&mut self, mishap: Mishap) -> Result<(), Trouble> {
        let (kind, orders): (_, &[fn(&str) -> Order<'_>]) = match mishap {
            Mishap::Panic => ("panic", &[|session| Order::Panic(session)]),
            Mishap::Kill => ("kill", &[|session| Order::Kill(session)]),
            Mishap::Park => ("park", &[|session| Order::Park(session)]),
            Mishap::Cancel => ("cancel", &[|session| Order::Cancel(session)]),
            Mishap::Pause => (
                "pause",
                &[
                    |session| Order::Pause(session),
                    |session| Order::Resume(session),
                ],
            ),
            Mishap::Stall => ("stall", &[]),
            Mishap::HangUp => ("hang_up", &[]),
        };
        self.fault(kind);
        self.was_killed |= matches!(mishap, Mishap::Panic | Mishap::Kill);
        for (index, order) in orders.iter().enumerate() {
            if index > 0 {
                tokio::time::sleep(HOLD).await;
            }
            match self
                .call(|| self.run.target.order(order(&self.session)))
                .await
            {
                // The steps of a reply that was just dropped may still be on the device.
                Err(Trouble::Refused(Refusal {
                    cause: Cause::Busy, ..
                })) if mishap == Mishap::Park => {}
                outcome => outcome?,
            }
        }
        if mishap == Mishap::Stall {
            tokio::time::sleep(HOLD).await;
        }
        Ok(())
    }

    async fn generate(
        &mut self,
        prompt: Vec<u32>,
        style: Style,
        max_tokens: u32,
        mishap: Option<(Mishap, usize)>,
    ) -> Result<(), Trouble> {
        let (run, mut since) = (self.run.clone(), Instant::now());
        let slack = if run.target.is_remote() {
            max_tokens as usize
        } else {
            0
        };
        self.possible.push(Possible {
            tokens: [&self.history[..], &prompt].concat(),
            unseen: slack,
        });
        let mut reply = self
            .call(|| {
                run.target
                    .generate(&self.session, prompt.clone(), style.sampling(max_tokens))
            })
            .await?;
        loop {
            if let Some((mishap, _)) = mishap.filter(|(_, after)| *after == self.generated.len()) {
                self.suffer(mishap).await?;
                since = Instant::now();
                if mishap == Mishap::HangUp {
                    // A server may have met an injected failure that this client never saw, and undone the reply.
                    self.unacknowledged.push(self.possible[0].clone());
                    self.possible.drain(..usize::from(slack == 0));
                    return Ok(());
                }
            }
            let Some(token) = self.timely(reply.next()).await?.transpose()? else {
                break;
            };
            let (waited, is_first) = (
                std::mem::replace(&mut since, Instant::now()).elapsed(),
                self.generated.is_empty(),
            );
            run.ledger.lock().count(|tally| {
                tally.tokens += 1;
                if is_first {
                    &mut tally.first_token
                } else {
                    &mut tally.between_tokens
                }
                .record(waited);
            });
            self.generated.push(token);
            self.possible[1].tokens.push(token.id);
        }
        let is_cancelled =
            matches!(mishap, Some((Mishap::Cancel, _))) || run.is_disturbed(self.epoch);
        if self.generated.len() != max_tokens as usize && !is_cancelled {
            return Err(Trouble::Broke(
                Check::History,
                format!(
                    "a reply of {max_tokens} tokens ended after {}",
                    self.generated.len()
                ),
            ));
        }
        self.acknowledge(self.possible[1].tokens.clone());
        Ok(())
    }
}

fn exactly(tokens: Vec<u32>) -> Possible {
    Possible { tokens, unseen: 0 }
}

fn must_refuse<T>(outcome: Result<T, Trouble>, cause: Cause, what: &str) -> Result<(), Trouble> {
    match outcome {
        Ok(_) => Err(Trouble::Broke(
            Check::Isolation,
            format!("{what} was accepted"),
        )),
        Err(Trouble::Refused(refusal)) if refusal.cause == cause => Ok(()),
        Err(trouble) => Err(trouble),
    }
}
