//! How an agent performs each operation, and what each may leave of the history.

use std::time::{Duration, Instant};

use actorlm::serve::proto::actorlm::Sampling;
use futures_util::StreamExt;

use super::{Agent, Possible, Trouble, exactly};
use crate::ledger::Check;
use crate::target::{Cause, Order, Origin, Refusal};
use crate::workload::{Mishap, Op, Style};

/// How long a stall or a pause lasts.
const HOLD: Duration = Duration::from_millis(100);

impl Agent {
    /// Notes that the history is `tokens` from now on, also after a restart.
    fn acknowledge(&mut self, tokens: Vec<u32>) {
        self.possible = vec![exactly(tokens)];
        self.unacknowledged.clear();
    }

    fn fault(&self, kind: &'static str) {
        self.run.ledger.lock().fault(kind);
    }

    pub(super) async fn apply(&mut self, op: &Op) -> Result<(), Trouble> {
        let run = self.run.clone();
        let session = self.session.clone();
        let target = &*run.target;
        let file = format!("soak-{}", self.index);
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
        let session = &self.session;
        let (kind, orders): (_, &[Order<'_>]) = match mishap {
            Mishap::Panic => ("panic", &[Order::Panic(session)]),
            Mishap::Kill => ("kill", &[Order::Kill(session)]),
            Mishap::Park => ("park", &[Order::Park(session)]),
            Mishap::Cancel => ("cancel", &[Order::Cancel(session)]),
            Mishap::Pause => ("pause", &[Order::Pause(session), Order::Resume(session)]),
            Mishap::Stall => ("stall", &[]),
            Mishap::HangUp => ("hang_up", &[]),
        };
        self.fault(kind);
        self.was_killed |= matches!(mishap, Mishap::Panic | Mishap::Kill);
        for (index, order) in orders.iter().enumerate() {
            if index > 0 {
                tokio::time::sleep(HOLD).await;
            }
            match self.call(|| self.run.target.order(*order)).await {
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
        let run = self.run.clone();
        let mut since = Instant::now();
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
            let waited = std::mem::replace(&mut since, Instant::now()).elapsed();
            let is_first = self.generated.is_empty();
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
